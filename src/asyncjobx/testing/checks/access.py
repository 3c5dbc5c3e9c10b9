"""The part of `SchedulerConformance` on inputs, `exec` and listing by metadata."""

from __future__ import annotations

import os
from pathlib import Path

import pytest

from asyncjobx import AppState, AppStatus, Input, UnsupportedError, UsageError
from asyncjobx.testing.subject import Bench, new_id


class AccessChecks:
    async def test_inputs_are_there_before_the_program_starts(self, bench: Bench) -> None:
        app = bench.app(
            'cd "$ASYNCJOBX_OUTPUT_DIR/.asyncjobx" && : > new && echo size $(wc -c < a)'
        )
        app.inputs = {"a": Input("digest", bytes(range(256)) * 10_000)}
        await bench.require(app)
        outcome = await bench.run(app)
        assert (outcome.status.state, outcome.said("size")) == (AppState.SUCCEEDED, ["2560000"])
        assert (await bench.runner.describe(outcome.status.handle)).inputs == app.inputs

    async def test_a_listing_is_filtered_by_metadata(self, bench: Bench) -> None:
        subject, tenant = bench.subject, f"{new_id()} & caf\u00e9, a=b"
        handles = []
        for metadata in ({"team/tenant": tenant, "x": "1"}, {"team/tenant": tenant.upper()}):
            app = bench.app("true")
            app.metadata = metadata
            handles.append(await bench.submit(app))
        for handle in handles:
            await bench.wait(handle)
        async with bench.deadline(), bench.stranger() as runner:
            found = await runner.list(subject.scheduler, metadata={"team/tenant": tenant})
        assert [status.handle for status in found] == handles[:1]

    async def test_exec_runs_where_the_replica_does(self, bench: Bench, tmp_path: Path) -> None:
        script = 'echo "folder $PWD"; echo started $ASYNCJOBX_REPLICA_ID; sleep 900 & wait'
        replicas = min(2, bench.capabilities.max_replicas or 2)
        app, last = bench.app(script, num_replicas=replicas, env={"OWN": "a b"}), replicas - 1
        await bench.require(app)
        handle, runner = await bench.submit(app), bench.runner
        await bench.until_line(handle, f"started {last}")
        await bench.until(handle, _all_running)

        async def run(*command: str, given: bytes = b"") -> tuple[int, bytes, bytes]:
            paths = [tmp_path / name for name in ("in", "out", "err")]
            paths[0].write_bytes(given)
            flags = (os.O_RDONLY, *[os.O_WRONLY | os.O_CREAT | os.O_TRUNC] * 2)
            stdin, stdout, stderr = streams = [*map(os.open, paths, flags)]
            try:
                async with bench.deadline():
                    code = await runner.exec(
                        handle, command, replica=last, stdin=stdin, stdout=stdout, stderr=stderr
                    )
            except UnsupportedError as refusal:
                pytest.skip(f"refused: {refusal}")
            finally:
                for stream in streams:
                    os.close(stream)
            return code, paths[1].read_bytes(), paths[2].read_bytes()

        words, data = ["it's", "$HOME", "", "a\nb", "*", "--", "\u2603"], bytes(range(256)) * 1000
        say = 'printf "[%s]" "$OWN" "$ASYNCJOBX_REPLICA_ID" "$@" >&2; pwd -P >&2; cat; exit 7'
        code, printed, errors = await run("sh", "-c", say, "sh", *words, given=data)
        assert (code, printed == data) == (7, True), errors
        assert (await run("no-such-program"))[0] == 127
        assert _all_running(await runner.status(handle))

        await runner.cancel(handle)
        folder = (await bench.outcome(handle)).said("folder")[0]
        expected = "".join(f"[{word}]" for word in ["a b", str(last), *words])
        assert errors.decode() == f"{expected}{folder}\n"
        with pytest.raises(UsageError, match="CANCELLED"):
            await run("true")


def _all_running(status: AppStatus) -> bool:
    states = {replica.state for role in status.roles for replica in role.replicas}
    return status.state is AppState.RUNNING and states <= {AppState.RUNNING}
