import pytest

from asyncjobx import AppDef, Checkpoint, Role, Runner
from asyncjobx.testing import FakeScheduler


@pytest.mark.parametrize(
    ("script", "sent"),
    [
        ("python t.py 'a; b'", "exec python t.py 'a; b'"),
        ("A=1 python t.py $B", "A=1 exec python t.py $B"),
        ('"$@"', 'exec "$@"'),
        *((text, text) for text in ("a; b", "a\nb", "a | b", "exec a", "exit 3", "A=1")),
    ],
)
async def test_a_checkpoint_reaches_the_one_command_of_a_shell(script, sent):
    app = AppDef("a", [Role("r", entrypoint="sh", args=["-c", script])], checkpoint=Checkpoint())
    async with Runner({"scheduler": "fake"}, home=False, plugins=[FakeScheduler()]) as runner:
        assert (await runner.dryrun(app)).app.roles[0].args == ["-c", sent]
    assert app.roles[0].args == ["-c", script]
