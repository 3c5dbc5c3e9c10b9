"""The options of `aws_sagemaker`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from asyncjobx.plugins import option
from asyncjobx_aws.options import AwsOptions

_NO_SDK = "Refused: only the SageMaker SDK uploads code. Use a workspace."


@dataclass(frozen=True)
class SageMakerOptions(AwsOptions):
    role: str = option(help="The ARN of the IAM role that the training job assumes.")
    instance_type: str | None = option(
        None, help="Such as ml.p5.48xlarge. Required unless the role has an aws_* resource."
    )
    instance_count: int | None = option(
        None, help="Must equal the role's num_replicas, which is the default."
    )
    volume_size: int = option(30, help="Each instance's storage, in GB.")
    volume_kms_key: str | None = option(None, help="The KMS key that encrypts that storage.")
    keep_alive_period_in_seconds: int | None = option(
        None, help="How long the instances stay in a warm pool after the job."
    )
    max_run: int | None = option(
        None, help="Seconds that the job may run. The lower of this and time_limit; else one day."
    )
    use_spot_instances: bool = option(False, help="Use managed spot training.")
    max_wait: int | None = option(
        None, help="Seconds that a spot job may wait and run. By default, as long as it may run."
    )
    max_retry_attempts: int | None = option(
        None, help="Retries after SageMaker's own internal errors, never after the program's."
    )
    input_mode: Literal["File", "Pipe", "FastFile"] = option(
        "File", help="How input channels reach the container."
    )
    output_path: str | None = option(
        None,
        help="The S3 folder in which each run gets a folder for /opt/ml/model. By default "
        "s3://sagemaker-REGION-ACCOUNT/, which is created if it is missing.",
    )
    output_kms_key: str | None = option(None, help="The KMS key that encrypts the output.")
    disable_output_compression: bool = option(False, help="Upload the output as plain files.")
    model_uri: str | None = option(
        None, help="A model in S3, given to the job as an input channel."
    )
    model_channel_name: str = option("model", help="The name of that channel.")
    checkpoint_s3_uri: str | None = option(None, help="The S3 folder that checkpoints sync with.")
    checkpoint_local_path: str | None = option(
        None, help="Their folder in the container, if not /opt/ml/checkpoints."
    )
    subnets: list[str] = option([], help="Subnets of your VPC; needs security_group_ids.")
    security_group_ids: list[str] = option([], help="Security groups in that VPC.")
    enable_network_isolation: bool = option(False, help="Cut the containers off from the network.")
    encrypt_inter_container_traffic: bool = option(False, help="Encrypt traffic between replicas.")
    environment: dict[str, str] = option({}, help="Variables; the role's own env wins.")
    hyperparameters: dict[str, str] = option(
        {}, help="Written to /opt/ml/input/config/hyperparameters.json."
    )
    container_log_level: int | None = option(
        None, help="The hyperparameter sagemaker_container_log_level."
    )
    tags: list[dict[str, str]] = option([], help='Tags, as [{"Key": ..., "Value": ...}].')
    metric_definitions: list[dict[str, str]] = option(
        [], help='Metrics to find in the logs, as [{"Name": ..., "Regex": ...}].'
    )
    enable_sagemaker_metrics: bool | None = option(None, help="Keep those metrics as time series.")
    debugger_hook_config: bool = option(False, help="Have SageMaker Debugger write to output_path.")
    disable_profiler: bool | None = option(None, help="Turn SageMaker's profiler off or on.")
    enable_infra_check: bool | None = option(None, help="Check the instances before the start.")
    training_repository_access_mode: Literal["Platform", "Vpc"] | None = option(
        None, help="Vpc for an image in a private registry in your VPC."
    )
    training_repository_credentials_provider_arn: str | None = option(
        None, help="The Lambda function that gives that registry's credentials."
    )
    base_job_name: str | None = option(None, help="No effect: the job's name is the app id.")
    source_dir: str | None = option(None, help=_NO_SDK)
    dependencies: list[str] = option([], help=_NO_SDK)
    git_config: dict[str, str] = option({}, help=_NO_SDK)
    code_location: str | None = option(None, help=_NO_SDK)
