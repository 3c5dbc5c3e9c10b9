"""Measure asyncjobx beside a hand-written floor and its peers. See docs/benchmarks.md."""

import argparse
import compileall
import importlib
import os
import platform
import sys
import time
from pathlib import Path

import harness
from report import Report, duration

import asyncjobx

BENCHMARKS = (
    *("submit", "exit_latency", "line_latency", "follow", "idle", "startup", "clusters"),
    *("slurm_sweep", "ssh_latency", "ssh_pull"),
    *("scale_home", "scale_watch", "big_log", "stalled_reader", "churn", "queued", "functions"),
    "ui",
    "mass_exit",
    "short_jobs",
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}")
    parser.add_argument("--no-peers", action="store_true", help="leave the other launchers out")
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is named {min(unknown)}; there are {', '.join(BENCHMARKS)}")
    if sys.platform != "linux":
        sys.exit("The benchmarks need Linux: they use pidfd, inotify and /proc.")

    compileall.compile_dir(Path(asyncjobx.__file__).parent, quiet=2)  # as an installer would
    print(
        f"Python {platform.python_version()}, Linux {platform.release()}, {os.cpu_count()} cores, "
        f"load {os.getloadavg()[0]:.1f}"
    )
    report, began, failed = Report(with_peers=not args.no_peers), time.monotonic(), []
    for name in args.names or BENCHMARKS:
        benchmark = importlib.import_module(name)
        report.section(name, benchmark.__doc__.partition("\n")[0])
        try:
            benchmark.run(report)
        except harness.MeasurementError as error:
            print(f"FAILED: {error}")
            failed.append(name)
    if report.stalls:
        report.section("stall", "The longest turn of the event loop in those")
        for name, (seconds, of_all) in report.stalls.items():
            report.target(name, duration(seconds), "50 ms", seconds <= 0.05)
            if of_all > seconds:
                report.row("  with its jobs let go", duration(of_all))
    print(f"\nMissed: {', '.join(report.missed) or 'none'}. Took {time.monotonic() - began:.0f} s.")
    if report.left_out:
        print(f"Left out, for the reasons above: {', '.join(report.left_out)}.")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
