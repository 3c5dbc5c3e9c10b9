"""The shell code that runs on the cluster."""

from importlib.resources import files


def _read(*names: str) -> str:
    return "\n".join((files(__name__) / f"{name}.sh").read_text() for name in names)


BATCH = _read("shared", "batch")
LOGIN = _read("shared", "login", "uploads", "outputs")
REPLICA = _read("replica")
