"""Stands for `asyncjobx.gang`. The upload replaces this file with a copy of that package."""

from asyncjobx.gang import ERROR_FILE_ENV, Gang, Restart, RoleRules, processes, read_error_file

__all__ = ["ERROR_FILE_ENV", "Gang", "Restart", "RoleRules", "processes", "read_error_file"]
