"""Describe a distributed app once, and run it on any scheduler from asyncio."""

from asyncjobx._lazy import lazy_exports

__version__ = "0.1.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncjobx.model.app import AppDef, Plan, Resource, RetryPolicy, Role
    from asyncjobx.model.errors import (
        AppExistsError,
        AsyncJobXError,
        BackendError,
        BackendRefusedError,
        BackendUnavailableError,
        ComponentError,
        ConfigError,
        HomeError,
        InvalidAppError,
        InvalidCursorError,
        InvalidHandleError,
        InvalidOptionError,
        OutputError,
        PlanWarning,
        PluginConflictError,
        PluginError,
        RunnerClosedError,
        SubmitUnknownError,
        UnknownAppError,
        UnknownPluginError,
        UnsupportedError,
        UsageError,
        WorkspaceError,
    )
    from asyncjobx.model.events import CallEvent, LogLine, Notice, StatusChange, Stream
    from asyncjobx.model.handles import Handle, parse_handle
    from asyncjobx.model.macros import macros
    from asyncjobx.model.mounts import BindMount, DeviceMount, VolumeMount, parse_mounts
    from asyncjobx.model.overlays import DEL, JOIN, PUT, apply_overlay, get_overlay, set_overlay
    from asyncjobx.model.secrets import Secret
    from asyncjobx.model.status import (
        AppState,
        AppStatus,
        AppStatusError,
        ReplicaState,
        ReplicaStatus,
        RoleStatus,
        WaitTimeoutError,
    )
    from asyncjobx.model.workspace import Workspace
    from asyncjobx.runner.runner import Runner
    from asyncjobx.runner.streams.event_stream import EventStream
    from asyncjobx.runner.streams.log_stream import LogStream
    from asyncjobx.runner.streams.result_stream import ResultStream
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "asyncjobx.model.app": "AppDef Plan Resource RetryPolicy Role",
            "asyncjobx.model.errors": (
                "AppExistsError AsyncJobXError "
                "BackendError BackendRefusedError "
                "BackendUnavailableError ComponentError "
                "ConfigError HomeError InvalidAppError "
                "InvalidCursorError InvalidHandleError "
                "InvalidOptionError OutputError PlanWarning "
                "PluginConflictError PluginError "
                "RunnerClosedError SubmitUnknownError "
                "UnknownAppError UnknownPluginError "
                "UnsupportedError UsageError "
                "WorkspaceError"
            ),
            "asyncjobx.model.events": "CallEvent LogLine Notice StatusChange Stream",
            "asyncjobx.model.handles": "Handle parse_handle",
            "asyncjobx.model.macros": "macros",
            "asyncjobx.model.mounts": "BindMount DeviceMount VolumeMount parse_mounts",
            "asyncjobx.model.overlays": ("DEL JOIN PUT apply_overlay get_overlay set_overlay"),
            "asyncjobx.model.secrets": "Secret",
            "asyncjobx.model.status": (
                "AppState AppStatus AppStatusError ReplicaState ReplicaStatus RoleStatus "
                "WaitTimeoutError"
            ),
            "asyncjobx.model.workspace": "Workspace",
            "asyncjobx.runner.streams.event_stream": "EventStream",
            "asyncjobx.runner.streams.log_stream": "LogStream",
            "asyncjobx.runner.streams.result_stream": "ResultStream",
            "asyncjobx.runner.runner": "Runner",
        },
    )

__all__ = [
    "DEL",
    "JOIN",
    "PUT",
    "AppDef",
    "AppExistsError",
    "AppState",
    "AppStatus",
    "AppStatusError",
    "AsyncJobXError",
    "BackendError",
    "BackendRefusedError",
    "BackendUnavailableError",
    "BindMount",
    "CallEvent",
    "ComponentError",
    "ConfigError",
    "DeviceMount",
    "EventStream",
    "Handle",
    "HomeError",
    "InvalidAppError",
    "InvalidCursorError",
    "InvalidHandleError",
    "InvalidOptionError",
    "LogLine",
    "LogStream",
    "Notice",
    "OutputError",
    "Plan",
    "PlanWarning",
    "PluginConflictError",
    "PluginError",
    "ReplicaState",
    "ReplicaStatus",
    "Resource",
    "ResultStream",
    "RetryPolicy",
    "Role",
    "RoleStatus",
    "Runner",
    "RunnerClosedError",
    "Secret",
    "StatusChange",
    "Stream",
    "SubmitUnknownError",
    "UnknownAppError",
    "UnknownPluginError",
    "UnsupportedError",
    "UsageError",
    "VolumeMount",
    "WaitTimeoutError",
    "Workspace",
    "WorkspaceError",
    "apply_overlay",
    "get_overlay",
    "macros",
    "parse_handle",
    "parse_mounts",
    "set_overlay",
]
