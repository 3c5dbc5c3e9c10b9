import os
import signal
import subprocess
import sys

from asyncjobx.gang import processes

STOP_A_TREE = """
import subprocess, sys
from asyncjobx.gang import processes

processes.become_subreaper()
job = "(trap '' TERM; setsid sleep 60 & echo $!); exec sleep 60"
child = subprocess.Popen(["sh", "-c", job], stdout=subprocess.PIPE, start_new_session=True)
orphan = int(child.stdout.readline())
tree = processes.ProcessTree(child.pid)
tree.stop(grace_period=0.2)
print(tree.code, processes.look_up(orphan))
"""


def test_a_tree_is_stopped_with_an_orphan_that_ignores_sigterm():
    output = subprocess.check_output([sys.executable, "-c", STOP_A_TREE], text=True, timeout=50)
    assert output.split() == ["-15", "None"]


def test_a_process_younger_than_the_one_seen_is_not_signalled():
    seen = processes.clock() - 1
    with subprocess.Popen(["sleep", "60"]) as child:
        assert child.pid in processes.children_by_parent(processes.table())[os.getpid()]
        processes.send(child.pid, seen, signal.SIGKILL)
        processes.send(child.pid, processes.clock(), signal.SIGTERM)
        assert child.wait() == -signal.SIGTERM
