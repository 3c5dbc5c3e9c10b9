import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncjobx.cli.launching.grid import trial_key, trials


def test_keys_are_labels_that_depend_on_the_values_alone():
    odd = trials(["x=0.1,0-1,0_1,A,a,é,...,'a,b'," + "long" * 50, "y=-1,1"])
    assert len(odd) == 18
    assert all(re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,19}[a-z0-9])", key) for key in odd)
    assert trials(["a=1", "b=2"]).items() <= trials(["b=3,2", "a=0,1"]).items()
    assert trial_key({"lr": "0.1", "seed": "2"}) == "0-1-2-oj2h77mg"  # stored sweeps rely on it


def test_a_sweep_ends_with_a_table_and_grows_without_repeats(cli, folder):
    what = ["--", "sh", "-c", "echo {n} ${n}{other} | tee -a ran; exit {n}"]
    result = cli("sweep", "--id", "s", "--over", "n=3,0", "--limit", "1", "--log", *what)
    header, failed, succeeded = (line.split() for line in result.out.splitlines())
    assert (result.code, header) == (1, ["n", "STATE", "EXIT", "HANDLE", "CAUSE"])
    assert (failed[:3], failed[-1], succeeded[:3]) == (
        ["3", "FAILED", "3"],
        "3",
        ["0", "SUCCEEDED", "0"],
    )
    assert "/main/0 3 {other}\n" in result.err

    grown = cli("sweep", "--id", "s", "--over", "n=1,0,3", "--json", *what).objects
    assert [(row["values"]["n"], row["exit_code"]) for row in grown] == [
        ("1", 1),
        ("0", 0),
        ("3", 3),
    ]
    assert (folder / "ran").read_text().split()[::2] == ["3", "0", "1"]
    cli("sweep", "--id", "s", "--over", "n=0,3", "--rerun-failed", *what)
    assert (folder / "ran").read_text().split()[::2] == ["3", "0", "1", "3"]


def test_a_dry_run_shows_the_ids_that_the_real_sweep_uses(cli, fake):
    fake.on_submit = lambda job: job.finish(int(job.submission.app.roles[0].args[0]))
    sweep, what = ["sweep", "-s", "fake", "--id", "s", "--over", "n=0,3"], ["--", "x", "{n}"]
    cli(*sweep, *what)
    for suffix in ("-rerun1", "-rerun2"):
        jobs, again = len(fake.jobs), [*sweep, "--rerun-failed"]
        shown = cli(*again, "--dryrun", "--json", *what).objects
        text = cli(*again, "--dryrun", *what).out
        assert len(fake.jobs) == jobs
        real = cli(*again, "--json", *what).objects
        assert [(row["handle"], row["reused"]) for row in shown] == [
            (row["handle"], row["reused"]) for row in real
        ]
        plan, table = text.split("=== TRIALS")
        assert suffix in plan
        assert [row.split()[-1][-len(suffix) :] for row in table.splitlines()[2:]] == [
            "reused)",
            suffix,
        ]
    resumed = cli(*sweep, "--dryrun", "--json", *what).objects
    assert [row["handle"] for row in resumed] == [row["handle"] for row in real]
    with fake.outage():  # a new sweep's dry run needs no backend
        assert cli("sweep", "-s", "fake", "--id", "t", "--over", "n=0", "--dryrun", *what).code == 0


def test_detached_with_an_app_file_and_a_refusal(cli, fake, folder):
    (folder / "a.yaml").write_text("name: a\nroles: [{name: w, entrypoint: x, args: ['{lr}']}]")
    sweep = ["sweep", "-s", "fake", "--id", "s", "--over", "lr=1,2,3", "-d", "--json"]
    assert len(cli(*sweep, "--dryrun", "a.yaml").objects) == 3
    assert "first of 3" in cli(*sweep[:-1], "--dryrun", "a.yaml").out
    fake.refuse_submits()
    result = cli(*sweep, "a.yaml")
    assert (result.code, len(fake.jobs)) == (3, 2)
    assert [row["msg"] for row in result.objects if row["state"] == "ERROR"] == ["quota exceeded"]
    assert cli(*sweep, "a.yaml").code == 0
    assert sorted(job.submission.app.roles[0].args[0] for job in fake.jobs.values()) == list("123")


def test_a_bad_value_starts_nothing(cli, fake):
    result = cli("sweep", "-s", "fake", "--over", "n=1,x", "utils.echo", "--num_replicas", "{n}")
    assert (result.code, fake.jobs) == (2, {})


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("[64,64], [128, 128]", ["[64,64]", "[128, 128]"]),
        ("(0.9,0.99),none", ["(0.9,0.99)", "none"]),
        ('{"a":[1,2],"b":"x"},{}', ['{"a":[1,2],"b":"x"}', "{}"]),
        ("f(1,2)", ["f(1,2)"]),
        ('"[1,2]"', ["[1,2]"]),
        ('"",--amp,"(",:),[', ["", "--amp", "(", ":)", "["]),
    ],
)
def test_a_value_is_never_cut_inside_brackets(listed, expected):
    assert [trial["x"] for trial in trials([f"x={listed}"]).values()] == expected


@given(st.lists(st.text("a1 ,;:=()[]{}'\n"), min_size=1, unique=True))
def test_quotes_keep_any_value_whole(choices):
    listed = ",".join(f'"{choice}"' for choice in choices)
    assert [trial["x"] for trial in trials([f"x={listed}"]).values()] == choices


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--over", "n=,--amp"], "empty place"),  # what the shell leaves of n="",--amp
        (["--over", "n=--amp,"], "empty place"),
        (["--over", "n=[1,2]"], "one value or several"),
        (["--over", "n=(1,2"], "bracket open"),
        (["--over", "n=1,2,seed=1,2"], "its own --over"),
        (["--over", "n=1,2", "seed=1,2"], "its own --over"),
        (["--over", "n=1,2", "--id", ""], "--id is empty"),
        (["--over", "n=1,2", "--parent_run_id", "g{n}"], "the same for all trials"),
    ],
)
def test_a_grid_that_could_be_misread_starts_nothing(cli, fake, flags, message):
    result = cli("sweep", "-s", "fake", "-d", *flags, "--", "x", "{n}", "{seed}")
    assert (result.code, fake.jobs, message in result.err) == (2, {}, True)
