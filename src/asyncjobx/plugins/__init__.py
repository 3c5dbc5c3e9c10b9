"""All that a plugin needs: the hooks, the contracts, and the parts that plugins share."""

from asyncjobx._lazy import lazy_exports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncjobx.model.options import NoOptions, option
    from asyncjobx.model.serial import app_from_dict
    from asyncjobx.model.status import status_from_json
    from asyncjobx.plugins.contracts.hooks import Provider, hookimpl
    from asyncjobx.plugins.contracts.logs import (
        LogChunk,
        LogEnd,
        LogGap,
        LogIdle,
        LogItem,
        LogRequest,
        LogSource,
    )
    from asyncjobx.plugins.contracts.outputs import (
        OUTPUT_ENV,
        FolderOutputs,
        OutputFile,
        Outputs,
        place_outputs,
    )
    from asyncjobx.plugins.contracts.scheduler import (
        Capabilities,
        Scheduler,
        SchedulerContext,
        Submission,
    )
    from asyncjobx.plugins.contracts.tracker import (
        Tracker,
        TrackerArtifact,
        TrackerContext,
        TrackerSource,
    )
    from asyncjobx.plugins.contracts.workspace import (
        Progress,
        WorkspaceBuilder,
        WorkspaceContext,
        WorkspacePlan,
    )
    from asyncjobx.plugins.kit.connecting import SharedConnection
    from asyncjobx.plugins.kit.files import (
        LeftOut,
        WorkspaceFile,
        digest_files,
        left_out_of,
        list_workspace,
    )
    from asyncjobx.plugins.kit.http import (
        HttpRefusedError,
        HttpUnavailableError,
        http_error,
        http_errors,
        http_session,
        proxy_for,
    )
    from asyncjobx.plugins.kit.ignore import IgnoreRules
    from asyncjobx.plugins.kit.job_record import JobRecord
    from asyncjobx.plugins.kit.pacing import (
        Backoff,
        Batcher,
        RateLimiter,
        paged,
        retrying,
        together,
    )
    from asyncjobx.plugins.kit.rendering import (
        RANK0_ENV,
        ShellExpression,
        describe_exit,
        replica_env,
        shell_word,
        short_name,
    )
    from asyncjobx.plugins.kit.replies import (
        dict_at,
        int_at,
        list_at,
        parse_json,
        parse_time_ns,
        text_at,
        time_at,
        value_at,
    )
    from asyncjobx.plugins.kit.role_command import RoleCommand
    from asyncjobx.plugins.kit.shared_logs import SharedLogs
    from asyncjobx.plugins.kit.snapshots import Snapshots
    from asyncjobx.plugins.kit.stopping import GangStopper
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "asyncjobx.model.options": "NoOptions option",
            "asyncjobx.model.serial": "app_from_dict",
            "asyncjobx.plugins.kit.files": (
                "LeftOut WorkspaceFile digest_files left_out_of list_workspace"
            ),
            "asyncjobx.plugins.contracts.hooks": "Provider hookimpl",
            "asyncjobx.plugins.kit.ignore": "IgnoreRules",
            "asyncjobx.plugins.kit.job_record": "JobRecord",
            "asyncjobx.plugins.contracts.logs": (
                "LogChunk LogEnd LogGap LogIdle LogItem LogRequest LogSource"
            ),
            "asyncjobx.plugins.contracts.outputs": (
                "OUTPUT_ENV FolderOutputs OutputFile Outputs place_outputs"
            ),
            "asyncjobx.plugins.kit.pacing": "Backoff Batcher RateLimiter paged retrying together",
            "asyncjobx.plugins.kit.rendering": (
                "RANK0_ENV ShellExpression describe_exit replica_env shell_word short_name"
            ),
            "asyncjobx.plugins.kit.role_command": "RoleCommand",
            "asyncjobx.plugins.contracts.scheduler": (
                "Capabilities Scheduler SchedulerContext Submission"
            ),
            "asyncjobx.plugins.kit.shared_logs": "SharedLogs",
            "asyncjobx.plugins.kit.snapshots": "Snapshots",
            "asyncjobx.plugins.contracts.tracker": (
                "Tracker TrackerArtifact TrackerContext TrackerSource"
            ),
            "asyncjobx.plugins.contracts.workspace": (
                "Progress WorkspaceBuilder WorkspaceContext WorkspacePlan"
            ),
            "asyncjobx.model.status": "status_from_json",
            "asyncjobx.plugins.kit.connecting": "SharedConnection",
            "asyncjobx.plugins.kit.http": (
                "HttpRefusedError HttpUnavailableError "
                "http_error http_errors http_session proxy_for"
            ),
            "asyncjobx.plugins.kit.replies": (
                "dict_at int_at list_at parse_json parse_time_ns text_at time_at value_at"
            ),
            "asyncjobx.plugins.kit.stopping": "GangStopper",
        },
    )

__all__ = [
    "OUTPUT_ENV",
    "RANK0_ENV",
    "Backoff",
    "Batcher",
    "Capabilities",
    "FolderOutputs",
    "GangStopper",
    "HttpRefusedError",
    "HttpUnavailableError",
    "IgnoreRules",
    "JobRecord",
    "LeftOut",
    "LogChunk",
    "LogEnd",
    "LogGap",
    "LogIdle",
    "LogItem",
    "LogRequest",
    "LogSource",
    "NoOptions",
    "OutputFile",
    "Outputs",
    "Progress",
    "Provider",
    "RateLimiter",
    "RoleCommand",
    "Scheduler",
    "SchedulerContext",
    "SharedConnection",
    "SharedLogs",
    "ShellExpression",
    "Snapshots",
    "Submission",
    "Tracker",
    "TrackerArtifact",
    "TrackerContext",
    "TrackerSource",
    "WorkspaceBuilder",
    "WorkspaceContext",
    "WorkspaceFile",
    "WorkspacePlan",
    "app_from_dict",
    "describe_exit",
    "dict_at",
    "digest_files",
    "hookimpl",
    "http_error",
    "http_errors",
    "http_session",
    "int_at",
    "left_out_of",
    "list_at",
    "list_workspace",
    "option",
    "paged",
    "parse_json",
    "parse_time_ns",
    "place_outputs",
    "proxy_for",
    "replica_env",
    "retrying",
    "shell_word",
    "short_name",
    "status_from_json",
    "text_at",
    "time_at",
    "together",
    "value_at",
]
