"""The transport that runs bash on this machine."""

import asyncio
import os
import signal
import threading

from asyncjobx_hpc.transport.processes import Local
from asyncjobx_hpc.transport.shells import Shells


async def test_closing_a_shell_that_has_just_ended_logs_nothing(monkeypatch, caplog):
    """As after a pull. Only asyncio may reap the process, and here it is late to do so."""
    waitpid, closing = os.waitpid, threading.Event()

    def late_waitpid(pid, options):
        if threading.current_thread() is not threading.main_thread():
            closing.wait(60)
        return waitpid(pid, options)

    monkeypatch.setattr(os, "waitpid", late_waitpid)
    pipe = await Local().spawn()
    await pipe.write(b"echo $$\n")
    pid = int(await pipe.read())
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    asyncio.get_running_loop().call_soon(closing.set)
    await pipe.aclose()
    assert caplog.messages == []


async def test_a_shell_gets_a_changed_environment_but_stays_with_its_cluster():
    shells, said = Shells(Local(), ""), []
    for trial in "aab":
        env = {"PATH": os.defpath, "TRIAL": trial, "SLURM_CONF": trial}
        [result] = await shells.run("echo $$ $TRIAL $SLURM_CONF", environment=env)
        said.append(result.text.split())
    await shells.close()
    assert [words[1:] for words in said] == [["a", "a"], ["a", "a"], ["b", "a"]]
    assert said[0] == said[1]  # the same shell, by its process id
