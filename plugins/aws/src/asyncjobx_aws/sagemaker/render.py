"""An app as a CreateTrainingJob request."""

from __future__ import annotations

import dataclasses
import math
import re
from typing import Any

from asyncjobx import InvalidOptionError, Role, UnsupportedError, apply_overlay, get_overlay
from asyncjobx.plugins import JobRecord, RoleCommand, Submission, list_at, text_at, value_at
from asyncjobx_aws.render import job_tags, names_nccl_interface, outputs_are_lost
from asyncjobx_aws.resources import INSTANCE_TYPE
from asyncjobx_aws.sagemaker.command import container_command
from asyncjobx_aws.sagemaker.options import SageMakerOptions

# Tags take few characters, and DescribeTrainingJob leaves them out. By SageMaker's convention,
# a hyperparameter with this prefix is not passed on to the user's script.
RECORD_PART = "sagemaker_asyncjobx_{}"

_RECORD_PARTS, _PART_LENGTH = 4, 2048
_ONE_DAY = 24 * 3600
_ROLE_ARN = re.compile(r"arn:aws[a-z-]*:iam::(\d{12}):role/.+")
_SDK_ONLY = ("source_dir", "dependencies", "git_config", "code_location")
_NOT_FOR_TRAINING = re.compile(r"(m5d|inf2)\..*|.*\.metal|m5\.(8|16)xlarge")  # of EC2's types


def render(submission: Submission[SageMakerOptions], region: str) -> dict[str, Any]:
    options, role = submission.options, submission.app.roles[0]
    _check_options(submission, role)
    with_env = dataclasses.replace(role, env={**options.environment, **role.env})
    command = container_command(
        with_env,
        submission.app_id,
        make_output_dir=submission.output_dir is not None,
        set_interface=not names_nccl_interface(submission.app, with_env),
    )
    # SageMaker adds only the job's name, so a later run of the id would overwrite the uploads.
    output_root = options.output_path or f"s3://{default_bucket(options, region)}"
    output_path = f"{output_root.rstrip('/')}/{submission.app_id}-{submission.uid}/"
    record = JobRecord.encode(submission, _RECORD_PARTS * _PART_LENGTH)
    hyperparameters = options.hyperparameters | {
        RECORD_PART.format(at // _PART_LENGTH): record[at : at + _PART_LENGTH]
        for at in range(0, len(record), _PART_LENGTH)
    }
    if options.container_log_level is not None:
        hyperparameters["sagemaker_container_log_level"] = str(options.container_log_level)
    tags = job_tags(submission, {tag["Key"]: tag["Value"] for tag in options.tags})
    provider = options.training_repository_credentials_provider_arn
    request = {
        "TrainingJobName": submission.app_id,
        "RoleArn": options.role,
        "AlgorithmSpecification": {
            "TrainingImage": role.image,
            "TrainingInputMode": options.input_mode,
            "ContainerEntrypoint": command.entrypoint,
            "ContainerArguments": command.arguments,
            "MetricDefinitions": [dict(metric) for metric in options.metric_definitions],
            "EnableSageMakerMetricsTimeSeries": options.enable_sagemaker_metrics,
            "TrainingImageConfig": {
                "TrainingRepositoryAccessMode": options.training_repository_access_mode
                or ("Vpc" if provider else None),
                "TrainingRepositoryAuthConfig": {
                    "TrainingRepositoryCredentialsProviderArn": provider
                },
            },
        },
        "ResourceConfig": {
            "InstanceType": _instance_type(submission, role),
            "InstanceCount": role.num_replicas,
            "VolumeSizeInGB": options.volume_size,
            "VolumeKmsKeyId": options.volume_kms_key,
            "KeepAlivePeriodInSeconds": options.keep_alive_period_in_seconds,
        },
        "StoppingCondition": _stopping_condition(submission),
        "OutputDataConfig": {
            "S3OutputPath": output_path,
            "KmsKeyId": options.output_kms_key,
            "CompressionType": "NONE" if options.disable_output_compression else None,
        },
        "InputDataConfig": [_model_channel(options)] if options.model_uri else None,
        "CheckpointConfig": {
            "S3Uri": options.checkpoint_s3_uri,
            "LocalPath": options.checkpoint_local_path,
        },
        "VpcConfig": {
            "Subnets": [*options.subnets],
            "SecurityGroupIds": [*options.security_group_ids],
        },
        "EnableNetworkIsolation": options.enable_network_isolation or None,
        "EnableInterContainerTrafficEncryption": options.encrypt_inter_container_traffic or None,
        "EnableManagedSpotTraining": options.use_spot_instances or None,
        "RetryStrategy": {"MaximumRetryAttempts": options.max_retry_attempts or None},
        "DebugHookConfig": {"S3OutputPath": output_path if options.debugger_hook_config else None},
        "ProfilerConfig": {
            "DisableProfiler": options.disable_profiler,
            "S3OutputPath": output_path if options.disable_profiler is False else None,
        },
        "InfraCheckConfig": {"EnableInfraCheck": options.enable_infra_check},
        "HyperParameters": hyperparameters,
        "Environment": command.env,
        "Tags": [{"Key": key, "Value": value} for key, value in tags.items()],
    }
    request = _without_blanks(request)
    filled = RoleCommand.fill_macros(role, submission.app_id)
    apply_overlay(request, get_overlay(submission.app, "aws_sagemaker", "CreateTrainingJob"))
    apply_overlay(request, get_overlay(filled, "aws_sagemaker", "CreateTrainingJob"))
    check(submission, request)
    if outputs_are_lost(submission, _lasting_folders(request)):
        submission.warn(
            "aws_sagemaker: output_root is neither in the checkpoint folder nor on a writable file "
            "system channel, so pull will not find the outputs; set the option checkpoint_s3_uri"
        )
    return request


def check(submission: Submission[SageMakerOptions], request: dict[str, Any]) -> None:
    """Refuse a request, overlaid or edited, whose job would not be found."""
    if value_at(request, "TrainingJobName") != submission.app_id:
        raise UnsupportedError("TrainingJobName must stay: the handle depends on it")
    if submission.fingerprint not in text_at(request, "HyperParameters", RECORD_PART.format(0)):
        raise UnsupportedError(
            "the sagemaker_asyncjobx hyperparameters must stay: they mark the job as ours"
        )


def account_of(options: SageMakerOptions) -> str:
    if parts := _ROLE_ARN.fullmatch(options.role):
        return parts[1]
    message = f"option role: expected arn:aws:iam::ACCOUNT:role/NAME, not {options.role!r}"
    raise InvalidOptionError("role", message)


def default_bucket(options: SageMakerOptions, region: str) -> str:
    """The same bucket that the SageMaker SDK uses."""
    return f"sagemaker-{region}-{account_of(options)}"


def _check_options(submission: Submission[SageMakerOptions], role: Role) -> None:
    options = submission.options
    account_of(options)
    for name in _SDK_ONLY:
        if getattr(options, name):
            raise UnsupportedError(
                f"option {name} needs the SageMaker SDK; put the code in a workspace or the image"
            )
    if options.instance_count not in (None, role.num_replicas):
        raise UnsupportedError(
            f"option instance_count is {options.instance_count}, but role {role.name} has "
            f"num_replicas={role.num_replicas}; each instance runs one replica"
        )
    for name, needed in (
        ("subnets", "security_group_ids"),
        ("security_group_ids", "subnets"),
        ("checkpoint_local_path", "checkpoint_s3_uri"),
        ("max_wait", "use_spot_instances"),
    ):
        if getattr(options, name) and not getattr(options, needed):
            raise InvalidOptionError(name, f"option {name} needs the option {needed}")
    for name, keys in (("tags", {"Key", "Value"}), ("metric_definitions", {"Name", "Regex"})):
        if any(item.keys() != keys for item in getattr(options, name)):
            raise InvalidOptionError(
                name, f"option {name}: each needs {' and '.join(sorted(keys))}"
            )
    if options.base_job_name:
        submission.warn("aws_sagemaker: base_job_name has no effect; the job's name is the app id")


def _instance_type(submission: Submission[SageMakerOptions], role: Role) -> str:
    named = role.resource.capabilities.get(INSTANCE_TYPE) if role.resource else None
    chosen = submission.options.instance_type or (named and f"ml.{named}")
    if not chosen:
        message = "option instance_type is required, unless the role has an aws_* resource"
        raise InvalidOptionError("instance_type", message)
    if not submission.options.instance_type and _NOT_FOR_TRAINING.fullmatch(str(named)):
        raise UnsupportedError(
            f"role {role.name}: SageMaker does not train on {chosen}; "
            "choose another resource, or set the option instance_type"
        )
    if role.resource and chosen != f"ml.{named}":
        submission.warn(f"role {role.name}: each replica gets one {chosen}, whatever its resource")
    return str(chosen)


def _stopping_condition(submission: Submission[SageMakerOptions]) -> dict[str, int | None]:
    options = submission.options
    limits = [math.ceil(limit) for limit in (options.max_run, submission.app.time_limit) if limit]
    run = min(limits, default=_ONE_DAY)
    wait = (options.max_wait or run) if options.use_spot_instances else None
    return {"MaxRuntimeInSeconds": run, "MaxWaitTimeInSeconds": wait}


def _lasting_folders(request: object) -> list[str]:
    """/opt/ml/model is not one: it is uploaded to a path that no `output_url` can match."""
    folders = [
        f"/opt/ml/input/data/{text_at(channel, 'ChannelName')}"
        for channel in list_at(request, "InputDataConfig")
        if text_at(channel, "DataSource", "FileSystemDataSource", "FileSystemAccessMode") == "rw"
    ]
    if text_at(request, "CheckpointConfig", "S3Uri"):
        folders.append(text_at(request, "CheckpointConfig", "LocalPath") or "/opt/ml/checkpoints")
    return folders


def _model_channel(options: SageMakerOptions) -> dict[str, Any]:
    source = {
        "S3DataType": "S3Prefix",
        "S3Uri": options.model_uri,
        "S3DataDistributionType": "FullyReplicated",
    }
    return {
        "ChannelName": options.model_channel_name,
        "DataSource": {"S3DataSource": source},
        "ContentType": "application/x-sagemaker-model",
        "InputMode": "File",
    }


def _without_blanks(data: dict[str, Any]) -> dict[str, Any]:
    values = {k: _without_blanks(v) if isinstance(v, dict) else v for k, v in data.items()}
    return {key: value for key, value in values.items() if value not in (None, [], {})}
