"""For authors of plugins and services. The conformance suites need pytest and pytest-asyncio."""

import sys

from asyncjobx._lazy import lazy_exports

if "pytest" in sys.modules:  # a failed check then shows its values
    _SUITES = "checks subject trackers workspaces"
    sys.modules["pytest"].register_assert_rewrite(*(f"{__name__}.{s}" for s in _SUITES.split()))

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncjobx.testing.fake import FakeScheduler as FakeScheduler
    from asyncjobx.testing.fake_job import FakeJob as FakeJob
    from asyncjobx.testing.schedulers import SchedulerConformance as SchedulerConformance
    from asyncjobx.testing.subject import Bench as Bench
    from asyncjobx.testing.subject import Subject as Subject
    from asyncjobx.testing.trackers import TrackerConformance as TrackerConformance
    from asyncjobx.testing.workspaces import WorkspaceConformance as WorkspaceConformance
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "asyncjobx.testing.fake": "FakeScheduler",
            "asyncjobx.testing.fake_job": "FakeJob",
            "asyncjobx.testing.schedulers": "SchedulerConformance",
            "asyncjobx.testing.subject": "Bench Subject",
            "asyncjobx.testing.trackers": "TrackerConformance",
            "asyncjobx.testing.workspaces": "WorkspaceConformance",
        },
    )
