import pytest

from asyncjobx import AppDef, Checkpoint, Role, Runner
from asyncjobx.testing import FakeScheduler


@pytest.mark.parametrize(
    ("script", "sent"),
    [
        ("python t.py 'a; b'", "exec python t.py 'a; b'"),
        ("A=1 python t.py $B", "A=1 exec python t.py $B"),
        ('"$@"', 'exec "$@"'),
        ("python t.py <in >> log 2>&1", "exec python t.py <in >> log 2>&1"),
        ("\npython t.py \\\n  --lr 1\n", "\nexec python t.py \\\n  --lr 1\n"),
        ("sh -c 'python t.py $A'", "exec sh -c 'exec python t.py $A'"),
        *((text, text) for text in ("a; b", "a\nb", "a | b", "exec a", "exit 3", "A=1")),
        *((text, text) for text in ("a &>b", "a >b &", "a <<E\nE", "kill -0 1", "a \\\n\nb")),
    ],
)
async def test_a_checkpoint_reaches_the_one_command_of_a_shell(script, sent):
    app = AppDef("a", [Role("r", entrypoint="sh", args=["-c", script])], checkpoint=Checkpoint())
    async with Runner({"scheduler": "fake"}, home=False, plugins=[FakeScheduler()]) as runner:
        assert (await runner.dryrun(app)).app.roles[0].args == ["-c", sent]
    assert app.roles[0].args == ["-c", script]


async def test_a_checkpoint_reaches_past_flags_and_a_second_shell():
    args = ["-c", '"$@"', "sh", "sh", "-ec", "python t.py ${app_id}"]
    app = AppDef("a", [Role("r", entrypoint="sh", args=args)], checkpoint=Checkpoint())
    async with Runner({"scheduler": "fake"}, home=False, plugins=[FakeScheduler()]) as runner:
        sent = (await runner.dryrun(app)).app.roles[0].args
    assert sent == ["-c", 'exec "$@"', "sh", "sh", "-ec", "exec python t.py ${app_id}"]
