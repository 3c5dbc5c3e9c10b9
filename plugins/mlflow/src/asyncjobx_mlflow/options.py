"""Where runs go."""

from __future__ import annotations

import configparser
import os
import re
from dataclasses import dataclass
from typing import Any

from asyncjobx.plugins import option

_PASSWORD = re.compile(r"://[^/]*:.*@")


@dataclass(frozen=True)
class MlflowOptions:
    tracking_uri: str | None = option(None, help="The server. By default `$MLFLOW_TRACKING_URI`.")
    experiment_name: str = option("asyncjobx", help="Holds the runs. It is created if need be.")
    artifact_location: str | None = option(None, help="For an experiment that is created.")
    upload_artifacts: bool = option(True, help="Copy local artifacts to the server.")
    config: str | None = option(None, help="A folder whose `.torchxconfig` has these options.")


def tracking_uri(configured: str | None) -> str | None:
    """Jobs get the launcher's URI without credentials, so their own for that server comes first."""
    own = os.environ.get("MLFLOW_TRACKING_URI")
    uri = configured or own
    if configured and own and own != configured and _adds_credentials(own, configured):
        uri = own
    return uri and absolute(uri)


def absolute(uri: str) -> str:
    """A plain path as an absolute one. `databricks` and `databricks-uc` are not paths."""
    if re.match(r"[A-Za-z][\w+.-]*:|databricks(-uc)?$", uri):
        return uri
    return os.path.abspath(os.path.expanduser(uri))


def _adds_credentials(uri: str, plain: str) -> bool:
    def address(text: str) -> str:
        return re.sub(r"(?<=://).*@|\?.*", "", text)

    return address(uri) == address(plain) and len(uri) > len(plain) and not _PASSWORD.search(plain)


def read_torchx_config(folder: str) -> dict[str, Any]:
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(os.path.join(os.path.expanduser(folder), ".torchxconfig"), encoding="utf-8-sig")
    section = dict(parser).get("tracker:mlflow", parser.defaults())
    keys = ("tracking_uri", "experiment_name", "artifact_location")
    return {key: section[key] for key in keys if key in section}
