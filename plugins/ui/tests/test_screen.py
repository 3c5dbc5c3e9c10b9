import json
from dataclasses import replace

import pytest
from asyncjobx_ui.model import logs

from asyncjobx import AppDef, AppState, Role, Runner
from asyncjobx.testing import FakeJob

MARKUP = "[red]a[/] [/nope] [@click=app.quit]b"
HOSTILE = f"{MARKUP}\x1b[2J\x1b]52;c;aGk=\x07\x9b\u202e"


async def test_it_follows_apps_that_come_change_and_go(ui, runner, submit, fake):
    async with ui() as screen:
        await screen.sees("No apps yet")
        job = await submit("first")
        await screen.sees("○ first", "Not started")
        job.write("hello\n")
        await screen.sees("● first", "hello", "following")
        (await submit("second", metadata={"team": "vision"})).finish(3)
        await screen.sees("✗ second", "exited with code 3", "▌● first")
        await screen.press("slash", *"team=vision", "enter")
        await screen.sees("1 of 2", "second", without=["first"])
        await screen.press("escape", "question_mark")
        await screen.sees("Keys", "Filter the list")
        await screen.press("escape")
        await runner.delete("fake:///second")
        await screen.sees("1 app ", "first", without=["second"])
        with fake.outage():
            await screen.sees("? first", "stale")
        job.finish()
        await screen.sees("✓ first")


async def test_an_id_that_is_reused_between_two_scans_shows_its_new_run(ui, runner, submit):
    (await submit("job")).finish(3)
    async with ui() as screen:
        await screen.sees("✗ job")
        fleet, handles = screen.main._fleet, await runner.handles()
        every = fleet.runner.handles

        async def never_missing(**since):
            return await every(**since) if since else handles

        fleet.runner.handles = never_missing
        await runner.delete("fake:///job")
        await submit("job")
        await screen.sees("○ job")


async def test_a_scheduler_is_shown_whoever_submits_to_it(ui, submit):
    await submit("ours", metadata={"team": "a"})
    await submit("theirs", metadata={"team": "b"})
    async with ui(home=False, scheduler="fake", metadata={"team": "a"}) as screen:
        await screen.sees("ours")
        await submit("later", metadata={"team": "a"})
        await screen.sees("later", "2 apps", without=["theirs"])


async def test_a_jobs_text_stays_text_in_every_pane(ui, runner, fake, monkeypatch):
    status = FakeJob._status
    hostile = {"msg": HOSTILE, "structured_error_msg": HOSTILE}
    monkeypatch.setattr(FakeJob, "_status", lambda job: replace(status(job), **hostile))

    async def metrics(self, handle):
        return {HOSTILE[:13]: 1, "text": HOSTILE + "\ud800"}

    def play(job):
        job.write(f"log {HOSTILE}\n")
        job.finish(1)

    monkeypatch.setattr(Runner, "metrics", metrics)
    fake.on_submit = play
    app = AppDef("app", [Role("w", entrypoint="echo", args=[HOSTILE])])
    async with runner.map([app], id_prefix="sweep") as results:
        [_ async for _ in results]
    async with ui(size=(200, 50)) as screen:
        for keys, shown in [
            ([], f"{MARKUP[:13]} against key"),
            (["1"], f"log {MARKUP}"),
            (["enter", "j", "2"], f"echo '{MARKUP}"),
            (["f"], f"\N{MULTIPLICATION SIGN} {MARKUP}"),
            (["slash", *"[/n", "enter"], "/[/n 1 of 1"),
        ]:
            await screen.press(*keys)
            await screen.sees(shown)
            assert screen.text.replace("\n", "").isprintable()


async def test_a_log_is_searched_and_narrowed_to_a_replica_and_an_attempt(ui, submit, monkeypatch):
    monkeypatch.setattr(logs, "TAIL", 50)
    job = await submit("train", replicas=2)
    job.write("the first Needle\n" + "".join(f"early {n}\n" for n in range(200)))
    job.requeue()
    job.write("".join(f"late {n}\n" for n in range(200)))
    job.write("other replica\n", replica=1)
    async with ui(size=(60, 30)) as screen:
        log = screen.main.inspector.log_pane
        await screen.until(lambda: log.window and len(log.window.lines) == 51)
        job.write("freshest\n", replica=1)
        await screen.sees("w/1#1 freshest")
        await screen.press("tab", "slash", *"e 160", "enter")
        await screen.sees("late 160", "late 161", without=["freshest"])
        await screen.press("slash", *"needle", "enter")
        await screen.sees("the first Needle", "whole log: 1 line")
        await screen.press("escape", "o", "j", "enter")
        await screen.sees("late 199", without=["freshest", "other replica"])
        await screen.press("t", "j", "j", "enter")
        await screen.sees("early 199", "attempt 0", without=["late"])
        await screen.press("g")
        await screen.sees("the first Needle", "early 0")


@pytest.mark.parametrize("reused", [False, True])
async def test_cancel_acts_on_the_confirmed_run_though_the_list_changes(ui, runner, submit, reused):
    chosen = await submit("chosen")
    async with ui() as screen:
        await screen.sees("▌○ chosen")
        await screen.press("c", "escape", "c")
        await screen.sees("Cancel chosen?")
        assert chosen.state is AppState.PENDING
        spared = [await submit("newer")]
        if reused:
            await runner.delete("fake:///chosen")
            spared.append(await submit("chosen"))
        await screen.main._fleet.reload()
        await screen.until(lambda: screen.main.apps.counts["pending"] == 2)
        await screen.press("y")
        await screen.toast("Cancelling chosen")
        assert chosen.state is AppState.CANCELLED
        assert {job.state for job in spared} == {AppState.PENDING}


async def test_rerun_and_pull_never_take_a_later_run_of_the_id(ui, runner, tmp_path, monkeypatch):
    async def run(word):
        script = f"echo {word} > $ASYNCJOBX_OUTPUT_DIR/word"
        app = AppDef(word, [Role("w", entrypoint="sh", args=["-c", script])])
        await runner.wait(await runner.submit(app, "local", app_id="job"))

    async def replace_with(word):
        await runner.delete("local:///job")
        await run(word)
        await screen.main._fleet.reload()
        await screen.until(lambda: (r := screen.main.apps.current) and r.item.status.name == word)

    monkeypatch.chdir(tmp_path)
    await run("one")
    async with ui() as screen:
        await screen.sees("✓ job")
        await screen.press("p")
        await replace_with("two")
        await screen.press("enter")
        await screen.toast("Pulled")
        assert (tmp_path / "job/word").read_text() == "one\n"

        await screen.press("r")
        await replace_with("three")
        await screen.press("y")
        await screen.until(lambda: any(n.severity == "error" for n in screen.app._notifications))
        assert await runner.handles() == ["local:///job"]

        monkeypatch.chdir("/")  # a rerun finds the job's own folder
        await screen.press("r", "y")
        await screen.sees("✓ three-")


async def test_read_only_changes_nothing(ui, submit):
    job = await submit("job")
    async with ui(read_only=True) as screen:
        await screen.sees("○ job", "read-only", without=["c cancel"])
        await screen.press("c", "y", "r", "y", "p")
        await screen.toast("does not pull")
        assert (job.state, len(screen.app.screen_stack)) == (AppState.PENDING, 1)


async def test_a_sweep_is_one_row_with_sortable_results(ui, runner):
    def trial(loss):
        script = f"echo '{json.dumps({'loss': loss})}' > $ASYNCJOBX_OUTPUT_DIR/metrics.json"
        return AppDef("t", [Role("w", entrypoint="sh", args=["-c", script if loss else "exit 1"])])

    def order():
        return [row.run.id for row in screen.main.inspector.results.table.rows]

    def losses():  # a trial whose metrics are not read yet sorts last, as the worst one does
        return sum("loss" in row.cells for row in screen.main.inspector.results.table.rows)

    trials = {1: trial(10), 2: trial(9), 3: trial(None), 4: trial(0.5)}
    async with ui() as screen:
        async with runner.map(trials, "local", id_prefix="lr") as results:
            [_ async for _ in results]
        await screen.sees("▸ lr", "✗1 ✓3", "loss against key", without=["key=1"])
        await screen.until(lambda: losses() == 3 and order() == ["lr-4", "lr-2", "lr-1", "lr-3"])
        await screen.press("tab", "S")
        await screen.until(lambda: order() == ["lr-1", "lr-2", "lr-4", "lr-3"])
        await screen.press("j", "enter")
        await screen.sees("▾ lr", "▌  ✓ key=2", "It printed nothing")
