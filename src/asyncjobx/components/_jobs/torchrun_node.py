# One node of dist.ddp, run by the job's own Python, 3.8 or later.
# After a change, run scripts/pack-torchrun: jobs get the packed copy, torchrun_node.b64.
from __future__ import annotations

import contextlib
import glob
import hashlib
import ipaddress
import json
import os
import queue
import re
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from typing import Any

TOKEN = hashlib.sha256(os.environ.get("ASYNCJOBX_HANDLE", "").encode()).hexdigest()[:24]
LOST_PEER = re.compile(
    r"Connection (closed|reset) by|(Dist(Backend|Network)|RendezvousConnection)Err"
)
# torchrun then supervises again, as the signal did not end the workers.
TIME_TO_SAVE = float(os.getenv("ASYNCJOBX_CHECKPOINT_BEFORE", "120"))
signals: dict[int, float] = {}  # when each was last passed on


def meeting_ports(first: int) -> list[int]:
    return [first] + [20000 + int(TOKEN[i : i + 6], 16) % 9000 for i in range(0, 24, 6)]


def own_address(link: socket.socket, host: str) -> str:
    """How other nodes reach this one. Its own name may not resolve for them."""
    address = re.sub(r"^::ffff:(?=.*\.)", "", link.getsockname()[0])
    return host if ipaddress.ip_address(address.split("%")[0]).is_loopback else address


def announce(store_port: int, first: int, host: str, heard: queue.Queue[str]) -> None:
    """Tell callers where the store is. Apps may share a host, so it has no fixed port."""
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    for port in meeting_ports(first):
        with contextlib.suppress(OSError):
            server = socket.create_server(
                ("", port), family=family, backlog=1024, dualstack_ipv6=both
            )
            break
    else:
        raise OSError(f"the rendezvous ports {meeting_ports(first)} are all in use")

    def answer(link: socket.socket) -> None:
        with contextlib.suppress(OSError), link:
            link.settimeout(60)
            link.sendall(f"{TOKEN} {store_port}\n".encode())
            if link.recv(1):  # only a node of this app replies
                heard.put(own_address(link, host))

    def serve() -> None:
        while True:
            with contextlib.suppress(ConnectionError):
                threading.Thread(target=answer, args=server.accept()[:1], daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()


def find_store(first: int, host: str, patience: float) -> tuple[int, str]:
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        for port in meeting_ports(first):
            with contextlib.suppress(OSError), socket.create_connection((host, port), 3) as link:
                token, _, store_port = link.makefile("rb").readline(64).partition(b" ")
                if token == TOKEN.encode():
                    link.sendall(b"!")
                    return int(store_port), own_address(link, host)
        time.sleep(0.3)
    raise TimeoutError(f"replica 0 did not answer at {host}, port {first}, in {patience:g} s")


def rendezvous(args: Any, port: int) -> Any:
    """Fills in `args`, and gives the store, which has to be kept alive."""
    from torch.distributed import TCPStore

    store, least, host = None, int(args.nnodes.split(":")[0]), "localhost"
    alone = args.nnodes.split(":")[-1] == "1"
    args.node_rank = replica = int(os.environ.get("ASYNCJOBX_REPLICA_ID", "0"))
    if not alone:
        # A TorchX scheduler has a variable of its own for it, which the bridge names.
        variable = os.environ.get("ASYNCJOBX_RANK0_ENV", "ASYNCJOBX_RANK0_HOST")
        host = os.environ.get(variable, "").strip("[]") or host
    if args.rdzv_backend == "c10d":
        args.node_rank = 0
        given = re.search(r"join_timeout\s*=\s*(\d+)", args.rdzv_conf)
        patience = float(given[1]) if given else 600.0
        if alone:
            port, address = 0, host
        elif replica:
            port, address = find_store(port, host, patience)
        else:
            store = TCPStore(host_name="localhost", port=0, is_master=True, wait_for_workers=False)
            heard: queue.Queue[str] = queue.Queue()
            announce(store.port, port, host, heard)
            try:
                address = heard.get(timeout=patience) if least > 1 else host
            except queue.Empty:
                raise TimeoutError(f"no other replica called in {patience:g} s") from None
            host, port = "localhost", store.port
        args.local_addr = args.local_addr or address
        args.rdzv_conf = f"{args.rdzv_conf},is_host={int(alone)}".lstrip(",")
    args.rdzv_endpoint = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return store


def forward_signals(api: Any) -> None:
    """Pass signals on to the workers, and let them end in their own time."""
    # torchrun would signal whole process groups, data loaders too. It would also stop the workers
    # once one of them fails or replica 0's store goes. It has no setting or hook for either.
    context = api.SubprocessContext
    start, poll, close = context._start, context._poll, context._close
    workers: list[Any] = []

    def forward(number: int, frame: Any) -> None:
        if not workers:
            api._terminate_process_handler(number, frame)
        signals[number] = time.monotonic()
        for worker in workers:
            worker.send_signal(number)

    def handle_signals(handler: Any) -> None:
        for name in ("USR1", "USR2", "TERM", "INT", "HUP"):
            signal.signal(getattr(signal, f"SIG{name}"), handler)

    def start_workers(self: Any) -> None:
        # The first workers run before `start` returns, so a signal has to wait until all are known.
        early: list[int] = []
        handle_signals(lambda number, _: early.append(number))
        try:
            start(self)
            workers[:] = [handler.proc for handler in self.subprocess_handlers.values()]
        finally:
            handle_signals(forward)
        for number in early:
            forward(number, None)

    def poll_workers(self: Any) -> Any:
        while signals and time.monotonic() < max(signals.values()) + TIME_TO_SAVE:
            if all(worker.poll() is not None for worker in workers):
                for worker in workers:
                    with contextlib.suppress(OSError):
                        os.killpg(worker.pid, signal.SIGTERM)  # what it left behind
                # With this error, torchrun neither waits for other nodes nor closes the rendezvous.
                stop = api.SignalException("", signal.Signals(min(signals)))
                failures = poll(self).failures.items()
                stop.failures = {int(self.envs[i]["RANK"]): failure for i, failure in failures}
                raise stop
            time.sleep(0.1)
        return poll(self)

    def close_workers(self: Any, *args: Any, **kwargs: Any) -> None:
        close(self, *args, **kwargs)
        workers.clear()

    context._start, context._poll, context._close = start_workers, poll_workers, close_workers


def traceback_of(failure: Any, log_dir: str) -> str:
    if isinstance(failure.message, dict):  # the script has @record
        return str(failure.message.get("extraInfo", {}).get("py_callstack", ""))
    logs = glob.glob(f"{glob.escape(log_dir)}/*/attempt_*/{failure.local_rank}/stderr.log")
    if not logs:
        return ""
    with open(max(logs, key=os.path.getmtime), "rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - 65536))
        text = re.sub(r"(?m)^\[rank\d+\]: ?", "", log.read().decode(errors="replace"))
    found = re.findall(
        r"(?m)^Traceback \(most recent call last\):\n(?: .*\n)+.*(?:\n[^[\n].*)*", text
    )
    return found[-1] if found else ""


def report(summary: str, trace: str, code: int) -> int:
    # The size fits a Kubernetes termination message.
    more = {"py_callstack": f"{summary}\n{trace[-2500:]}", "timestamp": str(int(time.time()))}
    cause = re.search(r"(?m)^(?!Traceback )\S.*", trace)
    message = f"{summary}: {cause[0][:300]}" if cause else summary
    print(message, file=sys.stderr, flush=True)
    if LOST_PEER.search(summary + trace) and int(os.getenv("ASYNCJOBX_NUM_REPLICAS", "1")) > 1:
        if signals:
            return code
        try:
            time.sleep(15)  # an app's status names the first replica to fail: the one at fault
        except Exception:  # torchrun's form of SIGTERM: the scheduler has heard from that one
            return 143
    with contextlib.suppress(OSError), open(os.getenv("TORCHELASTIC_ERROR_FILE", ""), "w") as file:
        json.dump({"message": {"message": message, "errorCode": code, "extraInfo": more}}, file)
    return code


def report_workers(failures: dict[int, Any], log_dir: str) -> int:
    """Blames the worker that failed of itself, not those that lost it or were stopped."""
    suspects = []
    for rank, failure in failures.items():
        trace = traceback_of(failure, log_dir)
        doubt = 1 if LOST_PEER.search(trace) else 2 if failure.exitcode == -15 and not trace else 0
        suspects.append((doubt, failure.timestamp, rank, failure.exitcode, trace))
    _, _, rank, code, trace = min(suspects)
    if -code in signals:  # it was told to stop, which is no error of its own
        return int(128 - code)
    how = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
    return report(f"rank {rank} {how}", trace, code if code > 0 else 128 - code)


def main() -> int:
    try:
        from torch.distributed import run
        from torch.distributed.elastic.multiprocessing import api
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    except ImportError as error:
        return report(f"{sys.executable} cannot import PyTorch: {error}", "", 1)
    port, *words = sys.argv[1:]
    cut = words.index("--")
    args = run.parse_args([*words[:cut], "script"])
    # torchrun would read some of these as its own flags, and would collapse doubled dollar signs.
    escaped = [word.replace("$", "$" * 2) for word in words[cut + 1 :]]
    args.training_script, *args.training_script_args = escaped
    scratch = ""
    try:
        _store = rendezvous(args, int(port))
        if not args.log_dir:
            args.log_dir = scratch = tempfile.mkdtemp(prefix="torchrun-")
        forward_signals(api)
        run.run(args)
    except ChildFailedError as error:
        return report_workers(error.failures, args.log_dir)
    except api.SignalException as stop:
        if not hasattr(stop, "failures"):  # no worker was running
            return 128 + int(stop.sigval)
        return report_workers(stop.failures, args.log_dir) if stop.failures else 0
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        return report(f"torchrun failed: {type(error).__name__}: {error}"[:1000], "", 1)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
