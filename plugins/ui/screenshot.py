"""Runs some local jobs, opens `asyncjobx ui` in tmux, and draws the screen into docs/ui.svg.

Run it with the virtual environment's Python.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from html import escape
from pathlib import Path

from rich.console import Console
from rich.text import Text

COLUMNS, ROWS = 140, 32
CELL, LINE, MARGIN = 8.4, 17, 10
BACKGROUND = "#16181f"
TRAIN = """
import json, math, os, random, sys, time

lr, batch, steps = float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
random.seed(f"{lr} {batch}")
best = 0.2 + 0.09 * (math.log10(lr) + 3) ** 2 + 3 / batch
if lr > 0.05 and batch > 16:
    raise FloatingPointError(f"loss is nan at step {random.randrange(900)}")
for step in range(1, steps + 1):
    loss = best + 2 / step + random.random() / 50
    print(f"step {step * 100:5}  loss {loss:.4f}  lr {lr:g}", flush=True)
    time.sleep(0.5 * (steps > 100))
with open(os.environ["ASYNCJOBX_OUTPUT_DIR"] + "/metrics.json", "w") as file:
    json.dump({"loss": loss, "accuracy": 1 - loss / 2}, file)
"""
JOBS = """
asyncjobx run --id tokenize -d -- sleep 2
asyncjobx run --id export-onnx -d -- python -c 'import onnxscript'
asyncjobx sweep --id lr --over lr=0.0001,0.0003,0.001,0.003,0.01,0.1 --over batch=16,64 -d \\
    -- python train.py {lr} {batch} 50
asyncjobx wait lr tokenize
asyncjobx run --id pretrain --replicas 2 -d -- python train.py 0.001 64 600
asyncjobx run --id evaluate --after pretrain -d -- python train.py 0.001 64 10
"""


def draw(screen: str) -> str:
    """An SVG of text with escape codes, as `tmux capture-pane -e` prints it."""
    console, lines = Console(), Text.from_ansi(screen).split("\n")
    width = round(max(map(len, lines)) * CELL) + 2 * MARGIN
    height = len(lines) * LINE + 2 * MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-size="14" '
        'font-family="Menlo, DejaVu Sans Mono, Consolas, monospace">',
        "<title>asyncjobx ui: a list of apps beside the results of a sweep</title>",
        f'<rect width="{width}" height="{height}" rx="8" fill="{BACKGROUND}"/>',
    ]
    for row, line in enumerate(lines):
        styles = (line.get_style_at_offset(console, at) for at in range(len(line)))
        y = MARGIN + row * LINE
        for style, run in itertools.groupby(enumerate(styles), lambda cell: cell[1]):
            places = [at for at, _ in run]
            if style.bgcolor and (fill := style.bgcolor.get_truecolor().hex) != BACKGROUND:
                parts.append(
                    f'<rect x="{MARGIN + places[0] * CELL:g}" y="{y}" height="{LINE}" '
                    f'width="{len(places) * CELL + 0.5:g}" fill="{fill}"/>'
                )
            # Each character gets its own place, so that columns line up in any font.
            if places := [at for at in places if line.plain[at] != " "]:
                xs = " ".join(f"{MARGIN + at * CELL:g}" for at in places)
                colour = style.color.get_truecolor().hex if style.color else "#d8dee9"
                weight = ' font-weight="bold"' if style.bold else ""
                text = escape("".join(line.plain[at] for at in places))
                parts.append(f'<text x="{xs}" y="{y + 13}" fill="{colour}"{weight}>{text}</text>')
    return "\n".join([*parts, "</svg>\n"])


def capture(folder: str) -> str:
    def run(*command: str) -> str:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout

    def tmux(*words: str) -> str:
        return run("tmux", "-u", "-f", os.devnull, "-S", f"{folder}/tmux", *words)

    def wait_for(text: str) -> None:
        deadline = time.monotonic() + 60
        while text not in tmux("capture-pane", "-p"):
            if time.monotonic() > deadline:
                sys.exit(f"The screen never showed {text!r}.")
            time.sleep(0.2)

    Path(folder, "train.py").write_text(TRAIN)
    try:
        run("sh", "-c", JOBS)
        tmux("new", "-d", "-x", str(COLUMNS), "-y", str(ROWS), "COLORTERM=truecolor asyncjobx ui")
        wait_for("▸ lr")
        tmux("send-keys", "j", "j", "Enter")
        wait_for("against")
        time.sleep(3)  # for the rest of the metrics
        return tmux("capture-pane", "-p", "-e", "-N").rstrip("\n")
    finally:
        tmux("send-keys", "q")
        run("asyncjobx", "cancel", "evaluate", "pretrain")
        run("asyncjobx", "wait", "pretrain")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ["ASYNCJOBX_HOME"] = f"{scratch}/home"
        os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        picture = draw(capture(scratch))
    (Path(__file__).resolve().parents[2] / "docs/ui.svg").write_text(picture, encoding="utf-8")
