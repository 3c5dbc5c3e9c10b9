"""The tests that hydra-core ships for launchers, on `local`."""

import pytest
from hydra import version
from hydra.test_utils import launcher_common_tests as suites


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path_factory, monkeypatch, hydra_restore_singletons):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    version.setbase("1.3")


@pytest.fixture
def launcher_name():
    return "asyncjobx"


@pytest.fixture
def overrides():
    """A new list for each test, as some of them extend it."""
    return ["hydra.job.chdir=true"]


class TestLauncher(suites.LauncherTestSuite):
    pass


class TestBatches(suites.BatchedSweeperTestSuite):
    @pytest.fixture
    def overrides(self, overrides):
        return [*overrides, "hydra.sweeper.max_batch_size=2"]


@pytest.mark.parametrize(
    "task_launcher_cfg, extra_flags",
    [pytest.param({}, ["-m", "hydra/launcher=asyncjobx"], id="local")],
)
class TestIntegration(suites.IntegrationTestSuite):
    pass
