"""Describe a distributed app once, and run it on any scheduler from asyncio."""

from asyncjobx._lazy import lazy_exports

__version__ = "0.1.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncjobx import futures as futures
    from asyncjobx.functions.outcomes import FunctionError as FunctionError
    from asyncjobx.functions.packing import function_app as function_app
    from asyncjobx.model.app import AppDef as AppDef
    from asyncjobx.model.app import Checkpoint as Checkpoint
    from asyncjobx.model.app import Input as Input
    from asyncjobx.model.app import Plan as Plan
    from asyncjobx.model.app import Resource as Resource
    from asyncjobx.model.app import RetryPolicy as RetryPolicy
    from asyncjobx.model.app import Role as Role
    from asyncjobx.model.causes import FailureGroup as FailureGroup
    from asyncjobx.model.causes import group_failures as group_failures
    from asyncjobx.model.errors import AdmissionError as AdmissionError
    from asyncjobx.model.errors import AppExistsError as AppExistsError
    from asyncjobx.model.errors import AsyncJobXError as AsyncJobXError
    from asyncjobx.model.errors import BackendError as BackendError
    from asyncjobx.model.errors import BackendRefusedError as BackendRefusedError
    from asyncjobx.model.errors import BackendUnavailableError as BackendUnavailableError
    from asyncjobx.model.errors import ComponentError as ComponentError
    from asyncjobx.model.errors import ConfigError as ConfigError
    from asyncjobx.model.errors import HomeError as HomeError
    from asyncjobx.model.errors import InvalidAppError as InvalidAppError
    from asyncjobx.model.errors import InvalidCursorError as InvalidCursorError
    from asyncjobx.model.errors import InvalidHandleError as InvalidHandleError
    from asyncjobx.model.errors import InvalidOptionError as InvalidOptionError
    from asyncjobx.model.errors import OutputError as OutputError
    from asyncjobx.model.errors import PlanWarning as PlanWarning
    from asyncjobx.model.errors import PluginConflictError as PluginConflictError
    from asyncjobx.model.errors import PluginError as PluginError
    from asyncjobx.model.errors import RunnerClosedError as RunnerClosedError
    from asyncjobx.model.errors import SubmitUnknownError as SubmitUnknownError
    from asyncjobx.model.errors import UnknownAppError as UnknownAppError
    from asyncjobx.model.errors import UnknownPluginError as UnknownPluginError
    from asyncjobx.model.errors import UnsupportedError as UnsupportedError
    from asyncjobx.model.errors import UsageError as UsageError
    from asyncjobx.model.errors import WorkspaceError as WorkspaceError
    from asyncjobx.model.events import CallEvent as CallEvent
    from asyncjobx.model.events import LogLine as LogLine
    from asyncjobx.model.events import Notice as Notice
    from asyncjobx.model.events import StatusChange as StatusChange
    from asyncjobx.model.events import Stream as Stream
    from asyncjobx.model.handles import Handle as Handle
    from asyncjobx.model.handles import parse_handle as parse_handle
    from asyncjobx.model.macros import macros as macros
    from asyncjobx.model.mounts import BindMount as BindMount
    from asyncjobx.model.mounts import DeviceMount as DeviceMount
    from asyncjobx.model.mounts import VolumeMount as VolumeMount
    from asyncjobx.model.mounts import parse_mounts as parse_mounts
    from asyncjobx.model.overlays import DEL as DEL
    from asyncjobx.model.overlays import JOIN as JOIN
    from asyncjobx.model.overlays import PUT as PUT
    from asyncjobx.model.overlays import apply_overlay as apply_overlay
    from asyncjobx.model.overlays import get_overlay as get_overlay
    from asyncjobx.model.overlays import set_overlay as set_overlay
    from asyncjobx.model.secrets import Secret as Secret
    from asyncjobx.model.status import AppState as AppState
    from asyncjobx.model.status import AppStatus as AppStatus
    from asyncjobx.model.status import AppStatusError as AppStatusError
    from asyncjobx.model.status import Reason as Reason
    from asyncjobx.model.status import ReplicaState as ReplicaState
    from asyncjobx.model.status import ReplicaStatus as ReplicaStatus
    from asyncjobx.model.status import RoleStatus as RoleStatus
    from asyncjobx.model.status import Source as Source
    from asyncjobx.model.status import WaitTimeoutError as WaitTimeoutError
    from asyncjobx.model.workspace import Workspace as Workspace
    from asyncjobx.runner.runner import Runner as Runner
    from asyncjobx.runner.streams.event_stream import EventStream as EventStream
    from asyncjobx.runner.streams.log_stream import LogStream as LogStream
    from asyncjobx.runner.streams.result_stream import ResultStream as ResultStream
else:
    _export = lazy_exports(
        __name__,
        {
            "asyncjobx.functions.outcomes": "FunctionError",
            "asyncjobx.functions.packing": "function_app",
            "asyncjobx.model.app": "AppDef Checkpoint Input Plan Resource RetryPolicy Role",
            "asyncjobx.model.causes": "FailureGroup group_failures",
            "asyncjobx.model.errors": (
                "AdmissionError AppExistsError AsyncJobXError BackendError BackendRefusedError "
                "BackendUnavailableError ComponentError ConfigError HomeError InvalidAppError "
                "InvalidCursorError InvalidHandleError InvalidOptionError OutputError PlanWarning "
                "PluginConflictError PluginError RunnerClosedError SubmitUnknownError "
                "UnknownAppError UnknownPluginError UnsupportedError UsageError WorkspaceError"
            ),
            "asyncjobx.model.events": "CallEvent LogLine Notice StatusChange Stream",
            "asyncjobx.model.handles": "Handle parse_handle",
            "asyncjobx.model.macros": "macros",
            "asyncjobx.model.mounts": "BindMount DeviceMount VolumeMount parse_mounts",
            "asyncjobx.model.overlays": ("DEL JOIN PUT apply_overlay get_overlay set_overlay"),
            "asyncjobx.model.secrets": "Secret",
            "asyncjobx.model.status": (
                "AppState AppStatus AppStatusError Reason ReplicaState ReplicaStatus RoleStatus "
                "Source WaitTimeoutError"
            ),
            "asyncjobx.model.workspace": "Workspace",
            "asyncjobx.runner.streams.event_stream": "EventStream",
            "asyncjobx.runner.streams.log_stream": "LogStream",
            "asyncjobx.runner.streams.result_stream": "ResultStream",
            "asyncjobx.runner.runner": "Runner",
        },
    )

    def __getattr__(name):
        if name == "futures":  # so that `import asyncjobx` is enough for `asyncjobx.futures`
            return __import__("asyncjobx.futures", fromlist=["Executor"])
        return _export(name)
