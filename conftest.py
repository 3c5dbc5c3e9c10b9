"""What every suite shares: the `service` marker, and isolation from the user's own set-up."""

import contextlib
import importlib.util
import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

SERVICES = Path(__file__).parent / "services"
LAB_SERVICES = {recipe.stem for recipe in SERVICES.glob("recipes/*.sh")}
# The table of failures has a row for each of these checks.
IN_THE_TABLE = {
    "a_failure_spends_its_own_roles_budget",
    "a_retry_restarts_what_its_policy_says",
    "an_elastic_role_fails_only_below_its_minimum",
    "success_needs_every_replica",
}
# These depend on the gang rules, and not on how the backend is reached.
RULES = {
    "a_checkpoint_is_continued_whatever_its_exit_code",
    "a_dependent_of_a_deleted_app_says_so",
    "a_last_checkpoint_is_no_success",
    "a_limit_holds_with_nobody_attached",
    "a_sidecar_ends_with_the_other_roles",
    "a_time_limit_fails_the_app",
    "after_outlasts_the_deletion_of_a_success",
    "attempts_share_the_output_folder",
    "failures_follow_the_gang_rules",
}


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "service(*names): needs these real services (see docs/testing.md)"
    )
    config.addinivalue_line(
        "markers", "slow_subject: runs the table of failures in place of its parts"
    )
    config.addinivalue_line("markers", "second_subject: another class runs the same rules")
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    if "ASYNCJOBX_TEST_SERVICES" not in os.environ:  # else services/with has done it
        _apply_safe_environment(patch)
        patch.setenv("ASYNCJOBX_TEST_SERVICES", "")
    _hide_user_settings(patch)


def pytest_collection_modifyitems(config, items):
    """Leave out the conformance checks that repeat another, as CI has no time for them all."""
    if os.environ.get("ASYNCJOBX_TEST_ALL_CHECKS") == "1":
        return
    repeats = [item for item in items if _is_repeat(item)]
    config.hook.pytest_deselected(items=repeats)
    items[:] = [item for item in items if not _is_repeat(item)]


def _is_repeat(item):
    name = getattr(item, "originalname", "").removeprefix("test_")
    if item.get_closest_marker("second_subject"):
        return name in RULES | IN_THE_TABLE
    return name in IN_THE_TABLE and bool(item.get_closest_marker("slow_subject"))


def pytest_runtest_setup(item):
    names = [name for marker in item.iter_markers("service") for name in marker.args]
    if reasons := {name: reason for name in names if (reason := _why_missing(name))}:
        # The schemas are other projects' files, which nothing here can install.
        required = reasons.keys() - {"crds"} and os.environ.get("ASYNCJOBX_REQUIRE_SERVICES") == "1"
        if required:
            pytest.fail("; ".join(reasons.values()), pytrace=False)
        pytest.skip("; ".join(reasons.values()))


@pytest.fixture(scope="session", autouse=True)
def _session_home(tmp_path_factory):
    """The home that fixtures of a wider scope than one test see."""
    yield from _temporary_home(tmp_path_factory)


@pytest.fixture(autouse=True)
def _test_home(tmp_path_factory):
    yield from _temporary_home(tmp_path_factory)


@pytest.fixture
def read_all():
    """Reads every file below some folders. A supervisor or a Runner may remove one meanwhile."""

    def read(*folders):
        contents = {}
        for parent, _, names in (entry for folder in folders for entry in os.walk(folder)):
            for path in filter(Path.is_file, (Path(parent, name) for name in names)):
                with contextlib.suppress(FileNotFoundError):
                    contents[path] = path.read_bytes()
        return contents

    return read


def _temporary_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ASYNCJOBX_HOME", str(tmp_path_factory.mktemp("home")))
        yield


def _why_missing(name):
    if name == "torch":
        if importlib.util.find_spec("torch") is None:
            return "needs PyTorch: install its CPU build into .venv"
    elif name == "crds":
        folder = os.environ.get("ASYNCJOBX_TEST_CRDS")
        if not (folder and any(Path(folder).glob("*.yaml"))):
            return "needs custom resource schemas: set ASYNCJOBX_TEST_CRDS to their folder"
    elif name not in LAB_SERVICES:
        pytest.fail(f"unknown service {name!r} in a marker", pytrace=False)
    elif name not in os.environ.get("ASYNCJOBX_TEST_SERVICES", "").split():
        return (
            f"needs {name}: as root, run `make services`, then `make test`"
            f" or `services/with {name} -- pytest ...`"
        )
    return None


def _apply_safe_environment(patch):
    for line in (SERVICES / "safe.env").read_text().splitlines():
        if line.startswith("#"):
            continue
        if "=" in line:
            patch.setenv(*line.split("=", 1))
        else:
            for name in [name for name in os.environ if fnmatchcase(name, line)]:
                patch.delenv(name)


def _hide_user_settings(patch):
    for name in list(os.environ):
        for_tests = name.startswith("ASYNCJOBX_TEST_") or name == "ASYNCJOBX_REQUIRE_SERVICES"
        if name.startswith(("ASYNCJOBX_", "TORCHX")) and not for_tests:
            patch.delenv(name)
    patch.delenv("PYTHONUNBUFFERED", raising=False)  # It would hide a missing flush.
    patch.setenv("TORCHXCONFIG", "")
    patch.setenv("ASYNCJOBX_SITE_CONFIG", os.devnull)
    patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
