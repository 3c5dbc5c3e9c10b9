"""Which cluster and namespace are meant, from the user's own configuration alone.

This blocks while it reads files. It does not use the client library, whose import takes seconds
that a dry run should not wait for.
"""

from __future__ import annotations

import os
from typing import NamedTuple
from urllib.parse import urlsplit

import yaml

from asyncjobx import BackendRefusedError, ConfigError, InvalidHandleError, InvalidOptionError
from asyncjobx.plugins import dict_at, list_at, text_at
from asyncjobx_kubernetes.options import ClusterOptions
from asyncjobx_kubernetes.schema import DNS_LABEL, Json

_SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


class Access(NamedTuple):
    """One way to a cluster. Without a `context` it is the service account of this pod."""

    server: str
    namespace: str
    context: str | None = None
    user: str = ""
    files: tuple[str, ...] = ()


def locate(options: ClusterOptions) -> str:
    """`SERVER/NAMESPACE`. With no cluster configured the server is empty, which suits a dry run."""
    accesses, current = _accesses(options)
    access = _preferred(options, accesses, current)
    if current and not (access and access.context):  # never fall back to this pod's cluster
        raise ConfigError(_no_such_context(options, accesses, current))
    namespace = options.namespace or (access and access.namespace) or "default"
    if not DNS_LABEL.fullmatch(namespace):
        raise InvalidOptionError("namespace", f"{namespace!r:.80} cannot be a namespace")
    server = address(options.cluster_url) if options.cluster_url else access and access.server
    if options.cluster_url and not server:
        raise InvalidOptionError("cluster_url", "option cluster_url: that is not a URL")
    return f"{server or ''}/{namespace}"


def split_location(location: str) -> tuple[str, str]:
    server, _, namespace = location.rpartition("/")
    if not DNS_LABEL.fullmatch(namespace):
        raise InvalidHandleError(
            f"{location!r:.200} is not a location of the form SERVER/NAMESPACE"
        )
    return server, namespace


def find_access(options: ClusterOptions, location: str) -> Access:
    """A handle only chooses among the clusters that are configured: it never adds one."""
    server, namespace = split_location(location)
    accesses, current = _accesses(options)
    preferred = _preferred(options, accesses, current)
    alias = address(options.cluster_url) if options.cluster_url else None
    if preferred and server in (preferred.server, alias):
        return preferred
    if matching := [access for access in accesses if access.server == server]:
        return max(matching, key=lambda access: access.namespace == namespace)
    if not accesses or not server:
        raise BackendRefusedError(
            f"no Kubernetes cluster is configured: {_paths(options)} has no current context, and "
            "this is not a pod; set KUBECONFIG, or the option kubeconfig or context"
        )
    raise BackendRefusedError(
        f"no context in {_paths(options)} leads to the API server {server}; add one, or set the "
        "option cluster_url if a context reaches that cluster under another address"
    )


def address(url: str) -> str:
    """A server's URL as handles spell it: without credentials, `https://` or port 443."""
    try:
        parts = urlsplit(url if "://" in url else f"https://{url}")
    except ValueError:
        return ""
    host = parts.netloc.rpartition("@")[2].lower()
    if parts.scheme == "https":
        return host.removesuffix(":443") + parts.path.rstrip("/")
    return f"{parts.scheme}://{host}{parts.path.rstrip('/')}"


def _preferred(options: ClusterOptions, accesses: list[Access], current: str) -> Access | None:
    named = {access.context: access for access in accesses}
    if options.context and options.context not in named:
        raise InvalidOptionError("context", _no_such_context(options, accesses, options.context))
    return named.get(options.context or current) or named.get(None)


def _no_such_context(options: ClusterOptions, accesses: list[Access], name: str) -> str:
    known = ", ".join(access.context for access in accesses if access.context) or "none"
    return (
        f"{_paths(options)} has no context {name!r} with a cluster that names a server; "
        f"such contexts there: {known}"
    )


def _accesses(options: ClusterOptions) -> tuple[list[Access], str]:
    """Every way to a cluster, and the current context. The first file wins, as in kubectl."""
    paths = filter(None, _paths(options).split(os.pathsep))
    loaded = {path: _load(path, bool(options.kubeconfig)) for path in paths}
    files = tuple(path for path, document in loaded.items() if dict_at(document))
    documents = [loaded[path] for path in files]
    clusters, contexts = _by_name(documents, "cluster"), _by_name(documents, "context")
    accesses = []
    for name, context in contexts.items():
        if server := text_at(clusters.get(text_at(context, "cluster")), "server"):
            namespace, user = text_at(context, "namespace"), text_at(context, "user")
            accesses.append(Access(address(server), namespace, name, user, files))
    if host := os.environ.get("KUBERNETES_SERVICE_HOST"):
        port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
        server = address(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        accesses.append(Access(server, _own_namespace()))
    return accesses, next(filter(None, (text_at(d, "current-context") for d in documents)), "")


def _paths(options: ClusterOptions) -> str:
    return options.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"


def _load(path: str, required: bool) -> object:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            document = yaml.safe_load(file)
    except OSError as error:
        if required or not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise ConfigError(f"cannot read the kubeconfig {path}: {error.strerror}") from None
        return None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The parser's message quotes the file, which holds secrets.
        mark = getattr(error, "problem_mark", None)
        at = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise ConfigError(f"the kubeconfig {path} is not valid YAML{at}") from None
    _check_types(document, path)
    return document


def _check_types(document: object, path: str) -> None:
    """Without this, a namespace `2024` would count as none, and a quoted "false" as true."""
    texts = [("current-context", dict_at(document))]
    texts += [("namespace", context) for context in _by_name([document], "context").values()]
    for key, fields in texts:
        if not isinstance(value := fields.get(key), str | None):
            raise ConfigError(f"the kubeconfig {path}: put the {key} {value!s:.80} in quotes")
    key = "insecure-skip-tls-verify"
    for cluster in _by_name([document], "cluster").values():
        if not isinstance(cluster.get(key), bool | None):
            raise ConfigError(f"the kubeconfig {path}: {key} is true or false, without quotes")


def _by_name(documents: list[object], kind: str) -> dict[str, Json]:
    found: dict[str, Json] = {}
    for entry in (entry for document in documents for entry in list_at(document, f"{kind}s")):
        found.setdefault(text_at(entry, "name"), dict_at(entry, kind))
    return found


def _own_namespace() -> str:
    try:
        with open(f"{_SERVICE_ACCOUNT}/namespace") as file:
            return file.read().strip()
    except OSError:
        return ""
