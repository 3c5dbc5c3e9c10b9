"""The shell code that runs on the cluster."""

from importlib.resources import files

from asyncjobx.gang import MAX_ERROR_BYTES, STDERR_TAIL_BYTES


def _read(*names: str) -> str:
    return "\n".join((files(__name__) / f"{name}.sh").read_text() for name in names)


VARIABLES = _read("variables")
BATCH = _read("shared", "journal", "steps", "requeues", "setup", "batch")
LOGIN = _read("variables", "shared", "login", "cluster", "uploads", "inputs", "outputs")
REPLICA = (
    _read("journal", "task", "signals", "replica")
    .replace("@MAX_ERROR_BYTES@", str(MAX_ERROR_BYTES))
    .replace("@STDERR_TAIL_BYTES@", str(STDERR_TAIL_BYTES))
)
