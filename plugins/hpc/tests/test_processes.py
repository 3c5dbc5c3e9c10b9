"""The transport that runs bash on this machine."""

import asyncio
import os
import signal
import threading

from asyncjobx_hpc.transport.processes import Local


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
