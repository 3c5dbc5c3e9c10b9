"""What every scheduler that supervises replicas itself needs: rules, processes and error files.

This package is shipped to clusters, and each local submit waits for its import. So it uses only
relative imports and the quick parts of the standard library, and runs on Python 3.10.
"""

from .error_files import ERROR_FILE_ENV, MAX_ERROR_BYTES, read_error_file, shorten_error
from .rules import Drop, End, Gang, Restart, RoleRules

__all__ = [
    "ERROR_FILE_ENV",
    "MAX_ERROR_BYTES",
    "Drop",
    "End",
    "Gang",
    "Restart",
    "RoleRules",
    "read_error_file",
    "shorten_error",
]
