"""The status of 1,000 Slurm jobs over SSH, and of 500 Kubernetes apps"""

import lab
from report import duration, times


def run(report):
    if slurm := lab.figures(report, ["slurm", "sshd"], "slurm_status.py"):
        floor, commands = slurm["floor_s"], slurm["commands"]
        report.row("one squeue", duration(floor))
        report.against_floor("asyncjobx", slurm["ours_s"], floor, 5)
        report.against_floor("  a Runner's first time", slurm["first_s"], floor, 4)
        report.target("  Slurm commands", str(commands), "2", commands <= 2)
    if kubernetes := lab.figures(report, ["kubernetes"], "kubernetes_status.py"):
        floor, lists = kubernetes["floor_s"], kubernetes["lists_by_kind"]
        report.row("one raw list", duration(floor))
        report.against_floor("asyncjobx", kubernetes["ours_s"], floor, 3)
        report.row(
            "  to a raw list per kind", times(kubernetes["ours_s"], kubernetes["both_kinds_s"])
        )
        report.target("  lists", str(lists), "one per kind", set(lists.values()) == {1})
        for who, key in (("  500 submits", "direct_"), ("  the same, 30 ms away", "")):
            serial, together = (
                kubernetes[f"{key}{how}_submit_s"] for how in ("serial", "concurrent")
            )
            text = f"{duration(serial)} in turn, {duration(together)} at once"
            text += f": {serial / together:.1f} x"
            report.target(who, text, "3 x quicker", serial >= 3 * together)
