"""Promise 6: text stays text."""

from __future__ import annotations

import copy

from asyncjobx import AppDef, AppState, Reason, UnsupportedError, parse_handle
from asyncjobx.testing.checks.common import SAY_RUN
from asyncjobx.testing.subject import Bench

_TEXTS = [
    *("two words", "it's", 'a"b', "$HOME", "$$5", "$(date)", "$(HOME)", "`id`", "", "a\nb", "x,y"),
    *("${other}", "$app_id", "back\\slash", "50%j", "-n", "*", "é☃", " edge ", "Ref::x", "a=b;c"),
    "last\n",
]


class TextChecks:
    async def test_arguments_and_env_arrive_byte_for_byte(self, bench: Bench) -> None:
        env = {f"V{index}": text for index, text in enumerate(_TEXTS)}
        show = 'show() { echo $1 x$(printf %s "$2" | od -An -v -tx1 | tr -d " \\n"); }'
        script = f'{show}; for a; do show arg "$a"; done; for v in {" ".join(env)}; do '
        app = bench.app(f'{script} eval "show env \\"\\${{$v-unset}}\\""; done', *_TEXTS, env=env)
        untouched = copy.deepcopy(app)
        await bench.require(app, warned=True)
        outcome = await bench.run(app)
        for kind in ("arg", "env"):
            assert [bytes.fromhex(code[1:]).decode() for code in outcome.said(kind)] == _TEXTS
        assert app == untouched

    async def test_every_replica_knows_its_place(self, bench: Bench) -> None:
        script = (
            'eval "rank0=\\$$3"; [ -n "$rank0" ] && [ -n "$ASYNCJOBX_RANK0_HOST" ] && '
            '[ -n "$TORCHX_RANK0_HOST" ] && [ "$TORCHX_JOB_ID" = "$ASYNCJOBX_HANDLE" ] && '
            f"{SAY_RUN} $ASYNCJOBX_NUM_REPLICAS $1 $N $2 $ASYNCJOBX_APP_ID $ASYNCJOBX_HANDLE"
        )
        args = ("r${replica_id}", "${app_id}", "${rank0_env}")
        env = {"N": "n${replica_id}"}
        roles = [bench.role(script, *args, name=name, env=env, num_replicas=2) for name in "ab"]
        app = AppDef("A name_with [odd] text, that is long.", roles[: bench.capabilities.max_roles])
        await bench.require(app, warned=True)
        outcome = await bench.run(app)
        handle = outcome.status.handle
        ids = f"{parse_handle(handle).app_id} " * 2
        assert (outcome.status.state, outcome.status.name) == (AppState.SUCCEEDED, app.name)
        assert sorted(outcome.said("run")) == [
            f"{role.name} {k} 0 2 r{k} n{k} {ids}{handle}" for role in app.roles for k in range(2)
        ]
        for line in outcome.lines:
            if line.text.startswith("run ") and line.role is not None:
                assert line.text.startswith(f"run {line.role} {line.replica} ")

    async def test_a_missing_program_fails_the_app(self, bench: Bench) -> None:
        app = bench.app("true")
        app.roles[0].entrypoint = "/no/such/program"
        try:
            handle = await bench.submit(app)
        except UnsupportedError:
            return
        status = await bench.wait(handle)
        assert status.state is AppState.FAILED
        assert status.msg
        # Where a shell starts the program, its exit code is all that tells of this.
        by_shell = any(r.exit_code == 127 for role in status.roles for r in role.replicas)
        bench.check_reason(status, Reason.START_FAILED, *[Reason.ERROR] * by_shell)
