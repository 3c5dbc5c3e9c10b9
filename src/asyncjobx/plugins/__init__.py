"""All that a plugin needs: the hooks, the contracts, and the parts that plugins share."""

from asyncjobx._lazy import lazy_exports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncjobx.model.options import NoOptions, option
    from asyncjobx.model.serial import app_from_dict
    from asyncjobx.plugins.files import (
        LeftOut,
        WorkspaceFile,
        digest_files,
        left_out_of,
        list_workspace,
    )
    from asyncjobx.plugins.hooks import Provider, hookimpl
    from asyncjobx.plugins.ignore import IgnoreRules
    from asyncjobx.plugins.job_record import JobRecord
    from asyncjobx.plugins.logs import (
        LogChunk,
        LogEnd,
        LogGap,
        LogIdle,
        LogItem,
        LogRequest,
        LogSource,
    )
    from asyncjobx.plugins.outputs import (
        OUTPUT_ENV,
        FolderOutputs,
        OutputFile,
        Outputs,
        place_outputs,
    )
    from asyncjobx.plugins.pacing import Backoff, Batcher, RateLimiter, paged, retrying, together
    from asyncjobx.plugins.rendering import (
        RANK0_ENV,
        ShellExpression,
        describe_exit,
        replica_env,
        shell_word,
        short_name,
    )
    from asyncjobx.plugins.role_command import RoleCommand
    from asyncjobx.plugins.scheduler import Capabilities, Scheduler, SchedulerContext, Submission
    from asyncjobx.plugins.shared_logs import SharedLogs
    from asyncjobx.plugins.snapshots import Snapshots
    from asyncjobx.plugins.tracker import Tracker, TrackerArtifact, TrackerContext, TrackerSource
    from asyncjobx.plugins.workspace import (
        Progress,
        WorkspaceBuilder,
        WorkspaceContext,
        WorkspacePlan,
    )
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "asyncjobx.model.options": "NoOptions option",
            "asyncjobx.model.serial": "app_from_dict",
            "asyncjobx.plugins.files": (
                "LeftOut WorkspaceFile digest_files left_out_of list_workspace"
            ),
            "asyncjobx.plugins.hooks": "Provider hookimpl",
            "asyncjobx.plugins.ignore": "IgnoreRules",
            "asyncjobx.plugins.job_record": "JobRecord",
            "asyncjobx.plugins.logs": (
                "LogChunk LogEnd LogGap LogIdle LogItem LogRequest LogSource"
            ),
            "asyncjobx.plugins.outputs": "OUTPUT_ENV FolderOutputs OutputFile Outputs place_outputs",
            "asyncjobx.plugins.pacing": "Backoff Batcher RateLimiter paged retrying together",
            "asyncjobx.plugins.rendering": (
                "RANK0_ENV ShellExpression describe_exit replica_env shell_word short_name"
            ),
            "asyncjobx.plugins.role_command": "RoleCommand",
            "asyncjobx.plugins.scheduler": ("Capabilities Scheduler SchedulerContext Submission"),
            "asyncjobx.plugins.shared_logs": "SharedLogs",
            "asyncjobx.plugins.snapshots": "Snapshots",
            "asyncjobx.plugins.tracker": ("Tracker TrackerArtifact TrackerContext TrackerSource"),
            "asyncjobx.plugins.workspace": (
                "Progress WorkspaceBuilder WorkspaceContext WorkspacePlan"
            ),
        },
    )

__all__ = [
    "OUTPUT_ENV",
    "RANK0_ENV",
    "Backoff",
    "Batcher",
    "Capabilities",
    "FolderOutputs",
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
    "digest_files",
    "hookimpl",
    "left_out_of",
    "list_workspace",
    "option",
    "paged",
    "place_outputs",
    "replica_env",
    "retrying",
    "shell_word",
    "short_name",
    "together",
]
