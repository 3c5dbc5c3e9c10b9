from asyncjobx import AppState, AppStatus, group_failures

OOM = "torch.OutOfMemoryError: CUDA out of memory"
CAUSES = {
    OOM: [
        f"w[0] exited with code 1: {OOM}. Tried to allocate 2.00 GiB. GPU 0 has 79 GiB",
        f"trainer[13] exited with code 1: [rank13]: {OOM}. Tried to allocate 20 MiB. Process 7",
    ],
    "FileNotFoundError: [Errno 2] No such file: '…'": [
        "w[0] exited with code 1: FileNotFoundError: [Errno 2] No such file: '/data/a.tar'",
        "w[1] exited with code 2: FileNotFoundError: [Errno 2] No such file: 'val/b-17.tar'",
    ],
    "ValueError: shape […] on …, loss …": [
        "w[0] exited with code 1: ValueError: shape [3, 224] on node-7, loss nan",
        "w[0] exited with code 1: ValueError: shape [1, 2, 3] on 10.0.0.2, loss -1e+30",
    ],
    "cannot reach …": ["cannot reach job-w-bcdfg", "cannot reach job-w-xzwvt"],
    "exited with code 3": ["a[0] exited with code 3", "b[7] exited with code 3"],
    "exited with code 137": ["a[0] exited with code 137"],
    "killed by SIGSEGV": ["w[0] was killed by SIGSEGV: step", "w[2] was killed by SIGSEGV"],
    "killed by SIGKILL": ["w[0] was killed by SIGKILL"],
    "KeyError: 'lr'": ["w[0] exited with code 1: KeyError: 'lr'"],
    "KeyError: 'seed'": ["w[0] exited with code 1: \x1b[31mKeyError\x1b[0m: 'seed'"],
    "S3Error: no": ["w[0] exited with code 1: S3Error: no"],
    "H5Error: no": ["w[0] exited with code 1: H5Error: no"],
    "no reason was given": [""],
}


def test_failures_group_by_cause_whatever_their_numbers_and_replicas():
    messages = [message for each in CAUSES.values() for message in each]
    failed = [AppStatus(AppState.FAILED, msg=text, handle="local:///job") for text in messages]
    groups = group_failures([*failed, AppStatus(AppState.CANCELLED, msg="by hand")])
    assert {group.title: [status.msg for status in group.statuses] for group in groups} == CAUSES
    assert (len(groups[0].statuses), len(groups[-1].statuses)) == (2, 1)
