"""What every scheduler that supervises replicas itself needs: rules, processes and error files.

This package is shipped to clusters, and each local submit waits for its import. So it uses only
relative imports and the quick parts of the standard library, and runs on Python 3.10.
"""

from .error_files import (
    ERROR_FILE_ENV,
    MAX_ERROR_BYTES,
    STDERR_TAIL_BYTES,
    error_from_stderr,
    error_line,
    hide_secrets,
    read_error_file,
    read_stderr_tail,
    secret_forms,
    shorten_error,
)
from .python_path import MODULES_ENV, import_from_workspace, take_module_folders
from .rules import CheckpointRules, Drop, End, Gang, Restart, RoleRules, Signal

__all__ = [
    "ERROR_FILE_ENV",
    "MAX_ERROR_BYTES",
    "MODULES_ENV",
    "STDERR_TAIL_BYTES",
    "CheckpointRules",
    "Drop",
    "End",
    "Gang",
    "Restart",
    "RoleRules",
    "Signal",
    "error_from_stderr",
    "error_line",
    "hide_secrets",
    "import_from_workspace",
    "read_error_file",
    "read_stderr_tail",
    "secret_forms",
    "shorten_error",
    "take_module_folders",
]
