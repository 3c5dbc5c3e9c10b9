"""Stands for `asyncjobx.gang`. The upload replaces this file with a copy of that package."""

from asyncjobx.gang import *  # noqa: F403
from asyncjobx.gang import processes as processes
