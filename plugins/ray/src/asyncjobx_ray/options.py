"""The options of the `ray` scheduler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from asyncjobx.plugins import option


@dataclass(frozen=True)
class RayOptions:
    dashboard_address: str | None = option(
        None,
        help="The Ray dashboard, as HOST:PORT or a URL. Default: $RAY_API_SERVER_ADDRESS, then "
        "$RAY_ADDRESS if it is an http or https URL, then 127.0.0.1:8265. It is required if "
        "$RAY_ADDRESS names another machine in any other way.",
        aliases=("address",),
        connection=True,
    )
    token: str | None = option(
        None,
        help="The cluster's token. Default: $RAY_AUTH_TOKEN, then the file $RAY_AUTH_TOKEN_PATH, "
        "then ~/.ray/auth_token.",
        connection=True,
        secret=True,
    )
    cluster_config_file: str | None = option(
        None,
        help="A file of Ray's cluster launcher, in place of dashboard_address. Its head is found "
        "with `ray get-head-ip`, so Ray must be on PATH here.",
        connection=True,
    )
    cluster_name: str | None = option(
        None, help="Replaces the name in cluster_config_file.", connection=True
    )
    requirements: str | None = option(
        None,
        help="A pip requirements file that Ray installs for the job. Default: requirements.txt of "
        "the first workspace that has one; `none` installs nothing.",
    )
    working_dir: str | None = option(
        None, help="Accepted for TorchX's sake, with a warning. The workspace is what is sent."
    )
    placement_strategy: Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"] = option(
        "SPREAD", help="How the placement group lays the replicas over the nodes."
    )
    placement_timeout: float = option(
        900.0, help="Seconds after which an app that has found no room fails; 0 waits for ever."
    )
    grace_period: float = option(
        10.0, help="Seconds between SIGTERM and SIGKILL when a replica is stopped."
    )
