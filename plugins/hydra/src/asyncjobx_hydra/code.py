"""Keeps the code of a multirun as it was submitted, while the user goes on editing."""

import keyword
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from asyncjobx import AppDef, AppStatus, Input, Plan, Role
from asyncjobx_hydra import configs

_MODULES = "function-modules"  # the input in which a function job has the user's modules


class FirstCode:
    """Gives the trials of later batches the code that the first of their kind had."""

    def __init__(self) -> None:
        self._modules: dict[tuple[str, ...], Input] = {}
        # By the trials' image: the role as it was last planned, and as it first ran.
        self._planned: dict[str | None, Role] = {}
        self._ran: dict[str | None, Role] = {}

    def keep_modules(self, app: AppDef, names: tuple[str, ...]) -> None:
        """`names` are those in the trial's config, which decide what modules it has."""
        if now := app.inputs.get(_MODULES):
            app.inputs[_MODULES] = replace(
                now, content=self._modules.setdefault(names, now).content
            )

    def keep_workspace(self, apps: list[AppDef], plan: Plan) -> None:
        """The apps have the same image, and `plan` is what the first of them would get now."""
        image, [now] = apps[0].roles[0].image, plan.app.roles
        self._planned[image] = now
        first = self._ran.get(image, now)
        # Only after a change, because a pinned app does not record its folder and commit.
        if _digest(first) != _digest(now):
            for app in apps:
                app.roles[0].workspace, app.roles[0].image = first.workspace, first.image

    def note_run(self, status: AppStatus) -> None:
        """A planned workspace can be used again only once a run has had it built."""
        for image, role in self._planned.items():
            if status.source and status.source.workspace == _digest(role):
                self._ran.setdefault(image, role)


def dotted_names(config: DictConfig) -> tuple[str, ...]:
    """The values that may name code, for `_target_`, `get_class` and the like."""
    task = {key: value for key, value in configs.plain(config).items() if key != "hydra"}
    with configs.as_current(config):
        texts = {*_texts(task, config, "")}
    return tuple(sorted(filter(_is_dotted_name, texts)))


def references_to(names: tuple[str, ...]) -> list[object]:
    """Objects that make a call depend on the named code, so that it travels with the call.

    Those are the script's own definitions, and a function with an import for each name. Nothing
    calls that function: a name that is no module leads to the module above it, or to nothing.
    """
    imports = "".join(f"    import {name}\n" for name in names)
    namespace: dict[str, object] = {"__name__": __name__}
    exec(f"def imports():\n{imports}    pass", namespace)
    script = vars(sys.modules["__main__"])
    own = [name.split(".")[1] for name in names if name.startswith("__main__.")]
    return [namespace["imports"], *(script.get(name) for name in own)]


def _texts(value: object, config: DictConfig, path: str) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _texts(item, config, f"{path}[{key}]")
    elif isinstance(value, str):
        yield value
        if path.endswith("[_target_]") and "${" in value:  # other resolvers are left to the job
            with suppress(OmegaConfBaseException):
                yield str(OmegaConf.select(config, path))


def _is_dotted_name(text: str) -> bool:
    parts = text.split(".")
    return len(parts) > 1 and all(p.isidentifier() and not keyword.iskeyword(p) for p in parts)


def _digest(role: Role) -> str | None:
    return role.workspace.digest if role.workspace else None
