import subprocess
import types

from asyncjobx.plugins import Provider, hookimpl
from asyncjobx.runner.logs import app_logs


def test_log_exits_with_3_when_the_backend_is_down(cli, fake, monkeypatch):
    monkeypatch.setattr(app_logs, "DRAIN_TIMEOUT", 0)
    assert cli("run", "-s", "fake", "--id", "a", "utils.echo").code == 0
    with fake.outage():
        result = cli("log", "a")
    assert (result.code, result.out) == (3, "")
    assert "fake is down" in result.err


def test_raw_lines_of_two_logs_are_never_joined(cli, fake):
    fake.on_submit = lambda job: (job.write("a"), job.write("b", stream="stderr"), job.finish())
    assert cli("run", "-s", "fake", "--id", "a", "utils.echo").code == 0
    assert cli("log", "--raw", "a").out == "a\nb"


def test_a_fault_in_a_plugins_command_names_its_distribution(cli, plugins):
    command = types.SimpleNamespace(add_arguments=lambda parser: None, run=lambda args: 1 / 0)

    class Acme:
        distribution = "acme-jobs"

        @hookimpl
        def asyncjobx_commands(self):
            return [Provider("divide", command)]

    plugins.append(Acme())
    result = cli("divide")
    assert result.code == 2
    assert "'divide' of acme-jobs failed: ZeroDivisionError" in result.err


def test_a_closed_stdout_is_no_error():
    done = subprocess.run("asyncjobx list >&-", shell=True, capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (0, b"")
