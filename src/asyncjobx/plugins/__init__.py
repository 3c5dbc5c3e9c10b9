"""All that a plugin needs: the hooks, the contracts, and the parts that plugins share."""

from asyncjobx._lazy import lazy_exports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncjobx.model.grammar import parse_pairs as parse_pairs
    from asyncjobx.model.options import NoOptions as NoOptions
    from asyncjobx.model.options import option as option
    from asyncjobx.model.serial import app_from_dict as app_from_dict
    from asyncjobx.model.status import error_text as error_text
    from asyncjobx.model.status import status_from_json as status_from_json
    from asyncjobx.plugins.contracts.exec import Console as Console
    from asyncjobx.plugins.contracts.exec import ExecRequest as ExecRequest
    from asyncjobx.plugins.contracts.hooks import Provider as Provider
    from asyncjobx.plugins.contracts.hooks import hookimpl as hookimpl
    from asyncjobx.plugins.contracts.logs import LogChunk as LogChunk
    from asyncjobx.plugins.contracts.logs import LogEnd as LogEnd
    from asyncjobx.plugins.contracts.logs import LogGap as LogGap
    from asyncjobx.plugins.contracts.logs import LogIdle as LogIdle
    from asyncjobx.plugins.contracts.logs import LogItem as LogItem
    from asyncjobx.plugins.contracts.logs import LogRequest as LogRequest
    from asyncjobx.plugins.contracts.logs import LogSource as LogSource
    from asyncjobx.plugins.contracts.outputs import INPUTS_FOLDER as INPUTS_FOLDER
    from asyncjobx.plugins.contracts.outputs import OUTPUT_ENV as OUTPUT_ENV
    from asyncjobx.plugins.contracts.outputs import OutputFile as OutputFile
    from asyncjobx.plugins.contracts.outputs import Outputs as Outputs
    from asyncjobx.plugins.contracts.outputs import place_outputs as place_outputs
    from asyncjobx.plugins.contracts.policy import AdmissionRequest as AdmissionRequest
    from asyncjobx.plugins.contracts.scheduler import Capabilities as Capabilities
    from asyncjobx.plugins.contracts.scheduler import Group as Group
    from asyncjobx.plugins.contracts.scheduler import Scheduler as Scheduler
    from asyncjobx.plugins.contracts.scheduler import SchedulerContext as SchedulerContext
    from asyncjobx.plugins.contracts.scheduler import Submission as Submission
    from asyncjobx.plugins.contracts.tracker import Tracker as Tracker
    from asyncjobx.plugins.contracts.tracker import TrackerArtifact as TrackerArtifact
    from asyncjobx.plugins.contracts.tracker import TrackerContext as TrackerContext
    from asyncjobx.plugins.contracts.tracker import TrackerSource as TrackerSource
    from asyncjobx.plugins.contracts.workspace import Progress as Progress
    from asyncjobx.plugins.contracts.workspace import WorkspaceBuilder as WorkspaceBuilder
    from asyncjobx.plugins.contracts.workspace import WorkspaceContext as WorkspaceContext
    from asyncjobx.plugins.contracts.workspace import WorkspacePlan as WorkspacePlan
    from asyncjobx.plugins.kit.connecting import SharedConnection as SharedConnection
    from asyncjobx.plugins.kit.environment import copy_environment as copy_environment
    from asyncjobx.plugins.kit.escapes import ESCAPE_SEQUENCE as ESCAPE_SEQUENCE
    from asyncjobx.plugins.kit.failures import describe_exit as describe_exit
    from asyncjobx.plugins.kit.failures import explain_failure as explain_failure
    from asyncjobx.plugins.kit.files import LeftOut as LeftOut
    from asyncjobx.plugins.kit.files import WorkspaceFile as WorkspaceFile
    from asyncjobx.plugins.kit.files import digest_files as digest_files
    from asyncjobx.plugins.kit.files import left_out_of as left_out_of
    from asyncjobx.plugins.kit.files import list_workspace as list_workspace
    from asyncjobx.plugins.kit.folder_outputs import FolderOutputs as FolderOutputs
    from asyncjobx.plugins.kit.http import HttpRefusedError as HttpRefusedError
    from asyncjobx.plugins.kit.http import HttpUnavailableError as HttpUnavailableError
    from asyncjobx.plugins.kit.http import http_error as http_error
    from asyncjobx.plugins.kit.http import http_errors as http_errors
    from asyncjobx.plugins.kit.http import http_session as http_session
    from asyncjobx.plugins.kit.http import ignoring as ignoring
    from asyncjobx.plugins.kit.http import proxy_for as proxy_for
    from asyncjobx.plugins.kit.http import submit_errors as submit_errors
    from asyncjobx.plugins.kit.ignore import IgnoreRules as IgnoreRules
    from asyncjobx.plugins.kit.job_record import JobRecord as JobRecord
    from asyncjobx.plugins.kit.pacing import Backoff as Backoff
    from asyncjobx.plugins.kit.pacing import Batcher as Batcher
    from asyncjobx.plugins.kit.pacing import RateLimiter as RateLimiter
    from asyncjobx.plugins.kit.pacing import paged as paged
    from asyncjobx.plugins.kit.pacing import retrying as retrying
    from asyncjobx.plugins.kit.pacing import together as together
    from asyncjobx.plugins.kit.rendering import RANK0_ENV as RANK0_ENV
    from asyncjobx.plugins.kit.rendering import ShellExpression as ShellExpression
    from asyncjobx.plugins.kit.rendering import check_utf8 as check_utf8
    from asyncjobx.plugins.kit.rendering import replica_env as replica_env
    from asyncjobx.plugins.kit.rendering import shell_keeps as shell_keeps
    from asyncjobx.plugins.kit.rendering import shell_word as shell_word
    from asyncjobx.plugins.kit.rendering import short_name as short_name
    from asyncjobx.plugins.kit.replies import dict_at as dict_at
    from asyncjobx.plugins.kit.replies import int_at as int_at
    from asyncjobx.plugins.kit.replies import list_at as list_at
    from asyncjobx.plugins.kit.replies import parse_json as parse_json
    from asyncjobx.plugins.kit.replies import parse_time_ns as parse_time_ns
    from asyncjobx.plugins.kit.replies import reading_reply as reading_reply
    from asyncjobx.plugins.kit.replies import text_at as text_at
    from asyncjobx.plugins.kit.replies import time_at as time_at
    from asyncjobx.plugins.kit.replies import value_at as value_at
    from asyncjobx.plugins.kit.role_command import RoleCommand as RoleCommand
    from asyncjobx.plugins.kit.shared_logs import SharedLogs as SharedLogs
    from asyncjobx.plugins.kit.snapshots import Snapshots as Snapshots
    from asyncjobx.plugins.kit.sorting import natural_key as natural_key
    from asyncjobx.plugins.kit.sorting import sort_by_value as sort_by_value
    from asyncjobx.plugins.kit.stopping import GangStopper as GangStopper
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "asyncjobx.model.grammar": "parse_pairs",
            "asyncjobx.model.options": "NoOptions option",
            "asyncjobx.model.serial": "app_from_dict",
            "asyncjobx.plugins.kit.files": (
                "LeftOut WorkspaceFile digest_files left_out_of list_workspace"
            ),
            "asyncjobx.plugins.contracts.exec": "Console ExecRequest",
            "asyncjobx.plugins.contracts.hooks": "Provider hookimpl",
            "asyncjobx.plugins.kit.ignore": "IgnoreRules",
            "asyncjobx.plugins.kit.job_record": "JobRecord",
            "asyncjobx.plugins.contracts.logs": (
                "LogChunk LogEnd LogGap LogIdle LogItem LogRequest LogSource"
            ),
            "asyncjobx.plugins.contracts.outputs": (
                "INPUTS_FOLDER OUTPUT_ENV OutputFile Outputs place_outputs"
            ),
            "asyncjobx.plugins.contracts.policy": "AdmissionRequest",
            "asyncjobx.plugins.kit.pacing": "Backoff Batcher RateLimiter paged retrying together",
            "asyncjobx.plugins.kit.rendering": (
                "RANK0_ENV ShellExpression check_utf8 replica_env shell_keeps shell_word short_name"
            ),
            "asyncjobx.plugins.kit.role_command": "RoleCommand",
            "asyncjobx.plugins.contracts.scheduler": (
                "Capabilities Group Scheduler SchedulerContext Submission"
            ),
            "asyncjobx.plugins.kit.shared_logs": "SharedLogs",
            "asyncjobx.plugins.kit.snapshots": "Snapshots",
            "asyncjobx.plugins.contracts.tracker": (
                "Tracker TrackerArtifact TrackerContext TrackerSource"
            ),
            "asyncjobx.plugins.contracts.workspace": (
                "Progress WorkspaceBuilder WorkspaceContext WorkspacePlan"
            ),
            "asyncjobx.model.status": "error_text status_from_json",
            "asyncjobx.plugins.kit.connecting": "SharedConnection",
            "asyncjobx.plugins.kit.environment": "copy_environment",
            "asyncjobx.plugins.kit.http": (
                "HttpRefusedError HttpUnavailableError "
                "http_error http_errors http_session ignoring proxy_for submit_errors"
            ),
            "asyncjobx.plugins.kit.replies": (
                "dict_at int_at list_at text_at time_at value_at "
                "parse_json parse_time_ns reading_reply"
            ),
            "asyncjobx.plugins.kit.escapes": "ESCAPE_SEQUENCE",
            "asyncjobx.plugins.kit.failures": "describe_exit explain_failure",
            "asyncjobx.plugins.kit.folder_outputs": "FolderOutputs",
            "asyncjobx.plugins.kit.sorting": "natural_key sort_by_value",
            "asyncjobx.plugins.kit.stopping": "GangStopper",
        },
    )
