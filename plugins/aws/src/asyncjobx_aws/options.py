"""The options that both schedulers have."""

from __future__ import annotations

import getpass
import os
import re
from dataclasses import dataclass

from asyncjobx import InvalidHandleError, InvalidOptionError
from asyncjobx.plugins import option

REMEMBERED = 50_000  # apps, in each cache: a long-lived service must not grow

_REGION = re.compile(r"[a-z]{2,4}(-[a-z]+)+-\d{1,2}")

# Calls a second for one account and region. Where regions differ, this is the lowest quota.
QUOTAS = {
    "SubmitJob": 50.0,
    "GetLogEvents": 10.0,
    "FilterLogEvents": 5.0,
    "DescribeLogStreams": 25.0,
    "DeleteLogStream": 15.0,
    "ListTrainingJobs": 2.0,
    # AWS publishes none for these.
    "DescribeJobs": 50.0,
    "ListJobs": 50.0,
    "DescribeTrainingJob": 20.0,
}


@dataclass(frozen=True)
class AwsOptions:
    region: str | None = option(
        None, help="The AWS region. By default $AWS_REGION, $AWS_DEFAULT_REGION or the profile's."
    )
    profile: str | None = option(
        None, connection=True, help="The profile in the AWS config files, if not the default."
    )
    endpoint_url: str | None = option(
        None, connection=True, help="One URL for every AWS service, in place of AWS's own."
    )
    quotas: dict[str, float] = option(
        {},
        connection=True,
        help="Calls a second by operation, where the account's quota is not the lowest default, "
        "such as GetLogEvents:25.",
    )
    user: str | None = option(None, help="The job's asyncjobx/user tag. By default the login name.")

    def __post_init__(self) -> None:
        if self.region and not re.fullmatch(r"[a-z0-9-]+", self.region):
            raise InvalidOptionError("region", f"option region: {self.region!r} is not a region")
        for operation, rate in self.quotas.items():
            if operation not in QUOTAS or rate <= 0:
                problem = f"expected a positive number for any of {', '.join(QUOTAS)}"
                raise InvalidOptionError("quotas", f"option quotas: {operation}: {problem}")


def find_region(options: AwsOptions) -> str:
    """Empty if nothing names one, which is good enough for a dry run. May read files."""
    environ = os.environ
    if region := options.region or environ.get("AWS_REGION") or environ.get("AWS_DEFAULT_REGION"):
        return region
    from botocore.exceptions import BotoCoreError  # type: ignore[import-untyped]
    from botocore.session import Session  # type: ignore[import-untyped]

    try:
        return str(Session(profile=options.profile).get_config_variable("region") or "")
    except BotoCoreError:
        return ""  # the first call reports what is wrong with the profile


def checked_region(region: str, options: AwsOptions) -> str:
    """Reject a handle's region if it could send a signed request to a host that is not AWS's.

    The region is part of the host name, and `batch.s3.amazonaws.com` is anyone's bucket.
    """
    if not region or _REGION.fullmatch(region):
        return region
    if options.endpoint_url or region == find_region(options):  # the user has named the host
        return region
    raise InvalidHandleError(f"{region!r:.100} is not an AWS region, such as us-east-1")


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""


LOGIN = _login()
