from datetime import UTC, datetime

import pytest

from asyncjobx import BackendRefusedError, BackendUnavailableError, UnknownAppError
from asyncjobx.plugins import (
    dict_at,
    int_at,
    list_at,
    parse_json,
    parse_time_ns,
    reading_reply,
    text_at,
    time_at,
)


def test_a_field_of_another_type_counts_as_absent():
    data = {"a": {"text": "x", "int": 0, "flag": True, "list": [1]}}
    assert (text_at(data, "a", "text"), int_at(data, "a", "int")) == ("x", 0)
    assert (list_at(data, "a", "list"), dict_at(data, "a")) == ([1], data["a"])
    for path in [("a", "flag"), ("a", "text", "deeper"), ("b",)]:
        found = [read(data, *path) for read in (text_at, int_at, list_at, dict_at, time_at)]
        assert found == ["", None, [], {}, None]


def test_a_reply_of_the_wrong_shape_is_a_backend_error():
    with pytest.raises(BackendUnavailableError, match="a job: KeyError"), reading_reply("a job"):
        {}["id"]
    with pytest.raises(BackendRefusedError), reading_reply("a job", BackendRefusedError):
        int("x")
    with pytest.raises(UnknownAppError), reading_reply("a job"):  # it is a LookupError too
        raise UnknownAppError("a")


def test_bad_json_is_none():
    assert [parse_json(text) for text in ("[1]", "{", b"\xff", "[" * 10**5)] == [[1], *[None] * 3]


@pytest.mark.parametrize(
    "value",
    ["2001-09-09T03:46:40+02:00", "2001-09-09T01:46:40.000000000Z", 10**12, 1e12],
)
def test_times(value):
    assert time_at(value) == time_at(time_at(value)) == datetime.fromtimestamp(10**9, UTC)


@pytest.mark.parametrize(
    "value", [0, -5, 10**30, float("nan"), "", "1970-01-01T00:00:00Z", "0001-01-01T00:00:00Z"]
)
def test_what_is_no_time(value):
    assert time_at(value) is None


def test_nanoseconds_are_kept():
    assert parse_time_ns("2001-09-09T01:46:40.000000001Z") == 10**18 + 1
    assert parse_time_ns("2001-09-09T02:46:40.5+01:00") == 10**18 + 5 * 10**8
    assert parse_time_ns("2001-13-09T01:46:40Z") is parse_time_ns("hello") is None
