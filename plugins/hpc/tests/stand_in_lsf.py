"""Stand-ins for LSF's commands, written from IBM's manuals. They really run the jobs.

usage: stand_in_lsf.py FOLDER COMMAND ARG...

Files in FOLDER change their ways: `down` (every command fails), `forgetful` (bjobs leaves out
ended jobs), `no-history` (so does bhist), `stat` (the state that bjobs gives for every job) and
`kill-wait` (seconds from bkill to SIGKILL).
"""

import contextlib
import json
import os
import signal
import sys
import time

FOLDER, COMMAND, *ARGS = sys.argv[1:]
VALUE_FLAGS = {"-J", "-o", "-n", "-q", "-W", "-R", "-gpu", "-w", "-P"}


def path(*parts):
    return os.path.join(FOLDER, *map(str, parts))


def read(*parts):
    try:
        with open(path(*parts)) as file:
            return file.read()
    except FileNotFoundError:
        return None


def write(text, *parts):
    with open(draft := path(f"draft-{os.getpid()}"), "w") as file:
        file.write(text)
    os.rename(draft, path(*parts))


def fail(message, code=255):
    print(message, file=sys.stderr)
    sys.exit(code)


def jobs():
    for number in sorted(int(name) for name in os.listdir(FOLDER) if name.isdigit()):
        if record := read(number, "record"):
            yield json.loads(record)


def signal_job(number, signum):
    for name in os.listdir(path(number)):
        if name.startswith("group-"):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(int(name.removeprefix("group-")), signum)


def start(number, argv, **env):
    if pid := os.fork():
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        write("", number, f"group-{pid}")
        return pid
    os.setpgid(0, 0)
    for signum in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGPIPE, signal.SIGTERM):
        signal.signal(signum, signal.SIG_DFL)
    os.execve(argv[0], argv, {**os.environ, **env})


def bsub():
    flags, words = {}, iter(ARGS)
    for word in words:
        if word not in VALUE_FLAGS | {"-r", "-rn", "-ti"}:
            fail(f"bsub: Illegal option -- {word}. Job not submitted.")
        flags[word] = next(words) if word in VALUE_FLAGS else True
    if flags.get("-q", "normal") != "normal":
        fail(f"{flags['-q']}: No such queue. Job not submitted.")
    number = 100
    while True:
        with contextlib.suppress(FileExistsError):
            os.mkdir(path(number := number + 1))
            break
    write(sys.stdin.read(), number, "script")
    os.chmod(path(number, "script"), 0o700)
    record = {"JOBID": str(number), "STAT": "PEND", "JOB_NAME": flags["-J"], "SUB_CWD": os.getcwd()}
    write(json.dumps(record), number, "record")
    print(f"Job <{number}> is submitted to default queue <normal>.", flush=True)
    if not os.fork():
        os.setsid()
        output = os.open(path(number, "spool"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        while run(number, record, flags) == "requeued":
            os.unlink(path(number, "kill"))


def run(number, record, flags):
    def become(stat, code="", reason=""):
        fields = {"STAT": stat, "EXIT_CODE": str(code or ""), "EXIT_REASON": reason}
        write(json.dumps({**record, **fields}), number, "record")

    awaited = [term.strip()[5:-1] for term in flags.get("-w", "").split("&&") if term]
    while states := {json.loads(read(n, "record"))["STAT"] for n in awaited} - {"DONE"}:
        if read(number, "kill"):
            return become("EXIT", reason=read(number, "kill"))
        if "EXIT" in states and "-ti" in flags:
            return become("EXIT", reason="TERM_ORPHAN_SYSTEM: orphaned job terminated by LSF")
        time.sleep(0.05)
    become("RUN")
    hosts = f"localhost {flags['-n']}"
    pid = start(number, [path(number, "script")], LSB_JOBID=str(number), LSB_MCPU_HOSTS=hosts)
    killed_at = None
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if not killed_at and read(number, "kill"):
            killed_at = time.monotonic()
            signal_job(number, signal.SIGINT)
            signal_job(number, signal.SIGTERM)
        elif killed_at and time.monotonic() > killed_at + int(read("kill-wait") or 20):
            signal_job(number, signal.SIGKILL)
        time.sleep(0.05)
    signal_job(number, signal.SIGKILL)
    code, reason = os.waitstatus_to_exitcode(ended[1]), read(number, "kill") or ""
    report = f"{reason}.\nExited with exit code {code}." if code else "Successfully completed."
    # Without LSB_STDOUT_DIRECT, the output file is written only now. Its folder may be deleted.
    with contextlib.suppress(OSError), open(flags["-o"], "a") as output:
        print(report, read(number, "spool"), sep="\n", file=output)
    become("EXIT" if code or reason else "DONE", code, reason)
    if "REQUEUE" in reason:
        time.sleep(0.3)
        return "requeued"


def blaunch():
    host, *argv = ARGS
    number = os.environ["LSB_JOBID"]
    if host not in os.environ["LSB_MCPU_HOSTS"].split()[::2]:
        fail(f"blaunch: host {host} is not allocated to this job")
    pid = start(number, ["/bin/sh", "-c", f"exec {' '.join(argv)}"])

    def forward(signum, frame=None):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signum)

    signal.signal(signal.SIGTERM, forward)
    reader, writer = os.pipe()
    if not os.fork():  # like RES, it ends the task once blaunch is gone
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.close(writer)
        os.read(reader, 1)
        forward(signal.SIGKILL)
        os.unlink(path(number, f"group-{pid}"))
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    sys.exit(code if code >= 0 else 128 - code)


def bjobs():
    fields = ARGS[ARGS.index("-o") + 1].upper().split()
    ended_too = "-a" in ARGS and read("forgetful") is None
    found = [job for job in jobs() if ended_too or job["STAT"] in ("PEND", "RUN")]
    if "-J" in ARGS:
        name = ARGS[ARGS.index("-J") + 1]
        found = [job for job in found if job["JOB_NAME"] == name]
        if not found:
            fail(f"Job <{name}> is not found")
    stat = {"STAT": read("stat")} if read("stat") else {}
    rows = [{field: {**job, **stat}.get(field, "") for field in fields} for job in found]
    if "-json" in ARGS:
        print("LSF is processing your request. Please wait ...")
        print(json.dumps({"COMMAND": "bjobs", "JOBS": len(rows), "RECORDS": rows}, indent=2))
    else:
        print("\n".join(" ".join(row.values()) for row in rows))


def bhist():
    found = [job for job in jobs() if job["JOBID"] in ARGS[3:] and read("no-history") is None]
    if not found:
        fail("No matching job found")
    for job in found:
        print(f"\nJob <{job['JOBID']}>, Job Name <{job['JOB_NAME']}>, User <u>, Command <x>")
        print("Mon Jan  5 10:00:00: Submitted from host <login>, to Queue <normal>;")
        if job["STAT"] == "DONE":
            print("Mon Jan  5 10:00:09: Done successfully. The CPU time used is 0.1 seconds;")
        elif job["STAT"] == "EXIT":
            print(f"Mon Jan  5 10:00:09: Exited with exit code {job['EXIT_CODE'] or 1}.")
            print(f"Mon Jan  5 10:00:09: Completed <exit>; {job['EXIT_REASON']};")


def bkill():
    [number] = ARGS
    if read(number, "record") is None:
        fail(f"Job <{number}>: No matching job found")
    if json.loads(read(number, "record"))["STAT"] in ("DONE", "EXIT"):
        fail(f"Job <{number}>: Job has already finished")
    write("TERM_OWNER: job killed by owner", number, "kill")
    print(f"Job <{number}> is being terminated")


def brequeue():
    [number] = ARGS
    write("TERM_REQUEUE_OWNER: job killed and requeued by owner", number, "kill")
    print(f"Job <{number}> is being requeued")


def lsid():
    print("IBM Spectrum LSF Standard 10.1.0.13\n\nMy cluster name is lab\nMy master name is login")


if COMMAND != "blaunch" and read("down") is not None:
    fail("batch system daemon not responding ... still trying")
{f.__name__: f for f in (bsub, bjobs, bhist, bkill, brequeue, blaunch, lsid)}[COMMAND]()
