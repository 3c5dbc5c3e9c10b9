"""TorchX's apps as ours, and ours as TorchX's."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torchx import specs, version

from asyncjobx import (
    AppDef,
    BindMount,
    DeviceMount,
    InvalidAppError,
    Plan,
    Resource,
    RetryPolicy,
    Role,
    VolumeMount,
    Workspace,
)
from asyncjobx.plugins import OUTPUT_ENV
from asyncjobx_torchx.macros import from_template, literal, to_template

_MOUNTS = {
    specs.BindMount: BindMount,
    specs.VolumeMount: VolumeMount,
    specs.DeviceMount: DeviceMount,
}
_PLAIN_FIELDS = ("name", "min_replicas", "num_replicas", "max_retries", "port_map")


@dataclasses.dataclass
class Request:
    """What a TorchX scheduler is given: its `app` is a TorchX `AppDef`."""

    app: Any
    cfg: dict[str, Any]
    pre_procs: list[str] = dataclasses.field(default_factory=list)
    """The roles that edit TorchX's own request later. To a policy, that makes an edited plan."""


class _Opaque(str):
    """An object that JSON has no type for. We store its text; a TorchX scheduler gets it back."""

    value: object

    def __deepcopy__(self, memo: object) -> _Opaque:
        return self


def _opaque(value: object) -> _Opaque:
    text = _Opaque(value)
    text.value = value
    return text


class ConvertedRole(Role):
    """Remembers the TorchX role, whose subclass and own fields a TorchX scheduler may need."""

    follows_torchx_macros = True
    source: _Opaque
    warnings: list[str]

    def pre_proc(self, scheduler: str, plan: Plan) -> Plan:
        original: Any = self.source.value
        warnings = list(self.warnings)
        has_pre_proc = type(original).pre_proc not in (specs.Role.pre_proc, Role.pre_proc)
        if isinstance(plan.request, Request):
            plan.request.pre_procs += [self.name] if has_pre_proc else []
        else:
            if has_pre_proc:
                warnings.append(f"its pre_proc edits TorchX's requests, so {scheduler} skips it")
            if (policy := _policy_name(original)) not in RetryPolicy.__members__:
                warnings.append(f"{scheduler} has no retry policy {policy}, and uses REPLICA")
        plan.warnings += [f"role {self.name}: {warning}" for warning in warnings]
        return plan


def from_torchx(app: Any) -> AppDef:
    """Invalid fields are copied as they are, so that the Runner's validation names them."""
    roles = [_role_from_torchx(role, f"roles[{i}]") for i, role in enumerate(app.roles)]
    metadata = {
        key: _storable(value) if isinstance(value, str | dict) else _opaque(value)
        for key, value in (app.metadata or {}).items()
    }
    return AppDef(app.name, roles, metadata)


def resource_from_torchx(resource: Any) -> Any:
    if not isinstance(resource, specs.Resource):
        return resource
    return Resource(
        resource.cpu,
        resource.gpu,
        resource.memMB,
        _storable(resource.capabilities),
        dict(resource.devices),
        _storable(getattr(resource, "tags", {})),
    )


def _role_from_torchx(original: Any, at: str) -> Any:
    if not isinstance(original, specs.Role):
        return original

    def in_metadata(text: str) -> str:
        first, *others = from_template(text)
        if others:
            problem = f"{text!r} spells out a macro, which metadata cannot hold"
            raise InvalidAppError(f"{at}.metadata", f"{problem} (see docs/migration.md)")
        return first

    # Each field is read as an attribute, which is what resolves `Role.overrides`.
    workspace: Any = getattr(original, "workspace", None)
    if hasattr(workspace, "projects"):
        workspace = Workspace({str(source): to for source, to in workspace.projects.items()})
    role = ConvertedRole(
        **{name: copy.copy(getattr(original, name)) for name in _PLAIN_FIELDS},
        image=original.image,
        retry_policy=RetryPolicy.__members__.get(_policy_name(original), RetryPolicy.REPLICA),
        resource=resource_from_torchx(original.resource),
        metadata=_map_text(_storable(original.metadata or {}), in_metadata),
        mounts=[_as_one_of(_MOUNTS, mount) for mount in original.mounts or ()],
        workspace=workspace,
    )
    role.source, role.warnings = _Opaque(at), []
    role.source.value = original
    _set_command(role, original.entrypoint, original.args, original.env or {})
    return role


def _set_command(role: ConvertedRole, entrypoint: Any, args: Any, env: Mapping[str, Any]) -> None:
    def pieces(text: Any) -> list[Any]:
        return from_template(text) if isinstance(text, str) else [text]

    role.entrypoint, role.args = entrypoint, args
    if not isinstance(args, list | tuple):
        return
    words, values = list(map(pieces, args)), {key: pieces(value) for key, value in env.items()}
    role.args = [word[0] for word in words]
    role.env = {key: value[0] for key, value in values.items() if len(value) == 1}
    cut = [[f"{key}=", *value] for key, value in values.items() if len(value) > 1]
    if cut or any(len(word) > 1 for word in words):
        # Our macros have no escape, so a shell joins the pieces after they have been filled in.
        words = [*([["env"], *cut] if cut else []), literal(str(entrypoint)), *words]
        numbers = iter(range(1, sum(map(len, words)) + 1))
        quoted = ('"' + "".join(f"${{{next(numbers)}}}" for _ in word) + '"' for word in words)
        role.entrypoint = "sh"
        role.args = ["-c", f"exec {' '.join(quoted)}", "sh", *(p for word in words for p in word)]
        role.warnings.append("it spells out a macro with $$, so it is started through sh")


def to_torchx(app: AppDef, app_id: str) -> Any:
    """`${app_id}` is filled in here: the scheduler would put its own id, and not the handle's."""

    def text(ours: str) -> str:
        return to_template(ours.replace("${app_id}", app_id))

    roles = [_role_to_torchx(role, text) for role in app.roles]
    return specs.AppDef(app.name, roles, _restored(app.metadata))


def make_output_dir_first(app: Any) -> None:
    """Edits a TorchX app, whose scheduler knows nothing of the output folder."""
    script = f'mkdir -p "${OUTPUT_ENV}" && exec "$@"'
    for role in app.roles:
        program = role.entrypoint.replace("$", "$$")  # TorchX fills macros into arguments only
        role.entrypoint, role.args = "sh", ["-c", script, "sh", program, *role.args]


def _role_to_torchx(role: Role, text: Callable[[str], str]) -> Any:
    policy = specs.RetryPolicy.__members__.get(role.retry_policy, specs.RetryPolicy.REPLICA)
    if isinstance(role, ConvertedRole):
        theirs: Any = copy.copy(role.source.value)
        if _policy_name(theirs) not in RetryPolicy.__members__:
            policy = theirs.retry_policy
        if overrides := getattr(theirs, "overrides", None):  # they would undo the fields below
            theirs.overrides = {k: v for k, v in overrides.items() if k not in vars(Role(""))}
    else:
        theirs = specs.Role(role.name, version.TORCHX_IMAGE, resource=specs.resource())
    for name in _PLAIN_FIELDS:
        setattr(theirs, name, copy.copy(getattr(role, name)))
    theirs.image = role.image or theirs.image
    theirs.entrypoint, theirs.retry_policy = role.entrypoint, policy
    theirs.args = [text(word) for word in role.args]
    theirs.env = {key: text(value) for key, value in role.env.items()}
    theirs.env["ASYNCJOBX_REPLICA_ID"] = specs.macros.replica_id
    theirs.env["ASYNCJOBX_RANK0_ENV"] = specs.macros.rank0_env
    theirs.metadata = _restored(_map_text(role.metadata, text))
    theirs.mounts = [_as_one_of({v: k for k, v in _MOUNTS.items()}, m) for m in role.mounts]
    if role.resource:
        fields = {field.name for field in dataclasses.fields(specs.Resource)}
        values = {key: value for key, value in vars(role.resource).items() if key in fields}
        theirs.resource = specs.Resource(**_restored(values))
    if hasattr(specs, "Workspace"):
        folder = role.workspace.directory if role.workspace else None
        theirs.workspace = specs.Workspace({folder: ""}) if folder else None
    return theirs


def _policy_name(role: Any) -> str:
    return str(getattr(role.retry_policy, "value", role.retry_policy))


def _as_one_of(twins: Mapping[Any, Any], mount: object) -> Any:
    for cls, twin in twins.items():
        if isinstance(mount, cls):
            return twin(*(getattr(mount, field.name) for field in dataclasses.fields(twin)))
    return mount


def _storable(value: Any) -> Any:
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _storable(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_storable, value))
    return value if value is None or isinstance(value, str | int | float) else _opaque(value)


def _map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _map_leaves(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_map_leaves(item, change) for item in value)
    return change(value)


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    return _map_leaves(value, lambda leaf: change(leaf) if type(leaf) is str else leaf)


def _restored(value: Any) -> Any:
    return _map_leaves(value, lambda leaf: leaf.value if isinstance(leaf, _Opaque) else leaf)
