"""However a job ends, what it has recorded is kept."""

import json
import os
import subprocess
import sys

import pytest

# Its import outlasts the timeout and needs a thread pool. So do its writes, which together
# outlast the timeout too.
TRACKER = """
import json, time
time.sleep(1.3)
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

class Slow:
    def add_metadata(self, run_id, metadata):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(time.sleep, metadata["seconds"]).result()
        with open("records", "a") as file:
            print(json.dumps(metadata), file=file)
"""
JOB = """
import atexit, functools, multiprocessing, os, sys, threading
from asyncjobx.tracker import AppRun

@functools.cache
def run():
    return AppRun("j", {"slow": lambda: __import__("slow").Slow()})

def record(seconds=0):
    run().add_metadata(seconds=seconds)

def in_pool(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        pool.map(record, [0, 1.2])

if __name__ == "__main__":
    exec(sys.argv[1])
"""


@pytest.mark.parametrize(
    ("code", "timeout", "count"),
    [
        ("record()", "1", 1),
        ("record(); os._exit(0)", "1", 1),
        ("record(); record(1.2); [record(0.3) for _ in range(10)]", "2.5", 12),
        ("in_pool('fork')", "", 2),
        ("in_pool('spawn')", "", 2),
        ("record(); os.wait() if os.fork() else (record(1.2), os._exit(0))", "", 2),
    ],
)
def test_no_record_is_lost(tmp_path, code, timeout, count):
    assert len(records(tmp_path, TRACKER, code, timeout)) == count


@pytest.mark.parametrize(
    "code",
    [
        "atexit.register(record, 1.2)",
        "threading.Thread(target=lambda: (threading.main_thread().join(), record(1.2))).start()",
    ],
)
def test_the_first_record_may_come_while_python_exits(tmp_path, code):
    without_pool = TRACKER.replace(
        'pool.submit(time.sleep, metadata["seconds"]).result()', 'time.sleep(metadata["seconds"])'
    )
    assert records(tmp_path, without_pool, code, "") == [{"seconds": 1.2}]


def records(folder, tracker, code, timeout):
    (folder / "slow.py").write_text(tracker)
    (folder / "job.py").write_text(JOB)
    env = {**os.environ, "ASYNCJOBX_TRACKER_TIMEOUT": timeout}
    subprocess.run([sys.executable, "job.py", code], cwd=folder, env=env, check=True)
    return [json.loads(line) for line in (folder / "records").read_text().splitlines()]
