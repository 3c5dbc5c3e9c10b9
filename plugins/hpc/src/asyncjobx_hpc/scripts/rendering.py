"""Writes the scripts of a job folder. No I/O."""

from __future__ import annotations

import functools
import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from asyncjobx import AppDef, BindMount, Role, UnsupportedError
from asyncjobx.gang import ERROR_FILE_ENV, End, Gang, secret_forms, take_module_folders
from asyncjobx.plugins import (
    OUTPUT_ENV,
    RANK0_ENV,
    ShellExpression,
    Submission,
    replica_env,
    shell_word,
)
from asyncjobx_hpc import scripts
from asyncjobx_hpc.contract import Launch

# What a shell cannot export as it is given, or would act on.
_NOT_EXPORTABLE = re.compile(
    r"(?![A-Za-z_][A-Za-z0-9_]*$).*|_|BASH.*|E?UID|PPID|GROUPS|SHELLOPTS|SHLVL|RANDOM|SRANDOM"
    r"|SECONDS|EPOCH(SECONDS|REALTIME)|LINENO|OPTIND|HISTCMD|FUNCNAME|DIRSTACK",
    re.DOTALL,
)
# replica.sh reads the file $5, so link that to the role's own.
_OWN_ERROR_FILE = (
    f'[ -n "$7" ] || (file=${ERROR_FILE_ENV}; [ -z "${{file##/*}}" ] || file=$PWD/$file; '
    'command -p ln -s "$file" "$5")'
)
# Undoes `keep_tools` in batch.sh.
_OWN_PATH = 'PATH=${PATH%":$ASYNCJOBX_TOOLS_PATH"}; unset ASYNCJOBX_TOOLS_PATH'
# Restores the user's variables from the copies that `run_setup` in batch.sh has made.
_OWN_VARIABLES = (
    'for _name in $ASYNCJOBX_KEPT; do eval "export $_name=\\"\\$ASYNCJOBX_KEPT_$_name\\""; '
    'unset "ASYNCJOBX_KEPT_$_name"; done; unset ASYNCJOBX_KEPT'
)
# The workspace goes last on the PATH, where that of a job which submitted this one would hide it.
_WORKSPACE_ON_PATH = (
    '_outer=:${ASYNCJOBX_WORK_PATH:-/-}; _path=$PATH:$PWD; case $_path in *"$_outer":*) '
    '_path=${_path%%"$_outer":*}:${_path#*"$_outer":} ;; esac; '
    'PATH=$_path; export ASYNCJOBX_WORK_PATH="$PWD"'
)
# As `import_from_workspace` does. Arguments: the original folder and its copy.
_IMPORT_FROM = (
    '_import_from() { _path=:${PYTHONPATH:+$PYTHONPATH:}; case $_path in *:"$1":*) '
    '_path=${_path%%:"$1":*}:$2:$1:${_path#*:"$1":} ;; *) _path=$_path$2: ;; esac; '
    '_path=${_path#:}; export PYTHONPATH="${_path%:}"; }'
)
# Flags of `env`, for what belongs to the job that submits this one. See `_secret_lines`.
_NOT_HANDED_DOWN = (
    "-u ASYNCJOBX_CHECKPOINT_BEFORE -u ASYNCJOBX_SECRET_NAMES ${ASYNCJOBX_SECRET_NAMES// / -u }"
)
# Files in a container that lacks the output folder would be lost with it. To outputs.sh, `work-0`
# is a workspace in which every file is new, so they are pulled and kept under the same names.
_OUTPUTS_NOT_MOUNTED = (
    f'[ -d "${OUTPUT_ENV}" ] || {{ {OUTPUT_ENV}=$1/work-0; mkdir -p "${OUTPUT_ENV}" || exit 126; }}'
)


def snapshot_digest(role: Role) -> str | None:
    """The digest of the role's workspace, if that is a folder."""
    return role.workspace.digest if role.workspace and role.workspace.directory else None


def snapshots_of(submission: Submission[Any]) -> dict[str, str]:
    """The workspace folders that the job needs on the cluster, by digest."""
    return {
        digest: str(role.workspace.directory)
        for role in submission.app.roles
        if (digest := snapshot_digest(role)) and role.workspace
    }


def submit_functions(
    submission: Submission[Any], command: Sequence[str], files: Mapping[str, str], inputs: str
) -> str:
    """Bash that defines `write_files`, `write_secrets` and `send`, for `submit` in login.sh."""
    return (
        f"write_files() {{ {inputs} && {file_writes(files)}; }}\n"
        f"write_secrets() {{ {secret_writes(submission)}; }}\n"
        + send_function([submission], command)
    )


def secret_writes(submission: Submission[Any]) -> str:
    secrets = {
        f"secrets/{role}": "".join(f"export {k}={shlex.quote(v)}\n" for k, v in values.items())
        for role, values in submission.secret_values.items()
    }
    for role, values in submission.secret_values.items():  # for `hide_secrets` in replica.sh
        forms = b"\n".join(secret_forms(values.values()))
        secrets[f"secrets/{role}@forms"] = forms.decode(errors="surrogateescape")
    return f"mkdir -p secrets && {file_writes(secrets)}" if secrets else ":"


def send_function(submissions: Iterable[Submission[Any]], command: Sequence[str]) -> str:
    """Bash that defines `send [FLAG...]`, which runs `command` with the submitter's variables.

    Batch systems store those, so it leaves out any that a secret may have been read from.
    """
    names = {
        name
        for submission in submissions
        for references in submission.secrets.values()
        for key, secret in references.items()
        for name in (key, secret.name if secret.source == "from_env" else key)
    }
    hidden = "".join(f"-u {shlex.quote(name)} " for name in sorted(names))
    program, flags = shlex.quote(command[0]), shlex.join(command[1:])
    lines = [
        f"type -P {program} >/dev/null || exec {program}",  # `failure` knows bash's words for this
        '[ -z "$_inherited" ] || eval "local -x $_inherited"',  # see variables.sh
        f'exec /usr/bin/env {_NOT_HANDED_DOWN} {hidden}{program} "$@" {flags}',
    ]
    return f"send() {{ {'; '.join(lines)}; }}"


def file_writes(files: Mapping[str, str]) -> str:
    """`printf` is a builtin, so no process gets a secret as an argument."""
    return " &&\n".join(f"printf %s {shlex.quote(v)} >{shlex.quote(k)}" for k, v in files.items())


def workspace_is_in_image(role: Role) -> bool:
    workspace = role.workspace
    return workspace is not None and bool(workspace.digest) and not workspace.directory


def job_files(
    submission: Submission[Any], launch: Launch, *, folder: str, cwd: str, outage: str
) -> dict[str, str]:
    """`folder` and `cwd` are shell words; `cwd` is for roles with no workspace.

    `outage` matches what the batch system's commands say when it cannot be reached.
    """
    files = {"batch.sh": _batch_script(submission, launch, folder, outage)}
    for role in submission.app.roles:
        container = launch.containers.get(role.name)
        if container is None:
            _check_bare(submission, role)
        script = _role_script(submission, role, cwd if container is None else None)
        if container:
            files[f"container-{role.name}.sh"] = script
            inner = f'"$1"/{shlex.quote(f"container-{role.name}.sh")}'
            folders = f"dir=$1\noutputs={_output_folder(submission, 'dir')}"
            start = f'start() {{ {_OWN_VARIABLES}; exec "$@"; }}'
            script = f'{folders}\n{start}\nstart {" ".join(container)} {inner} "$@"\n'
        files[f"role-{role.name}.sh"] = script
    signal = submission.app.checkpoint.signal if submission.app.checkpoint else ""
    return {**files, "replica.sh": _replica_script(signal)}


@functools.cache  # so that the plans of a sweep hold one copy
def _replica_script(signal: str) -> str:
    return f"_checkpoint={signal}\n{scripts.REPLICA}"


def _output_folder(submission: Submission[Any], variable: str) -> str:
    """A shell word, given the variable that holds the job's folder."""
    return f'"${{{variable}%/*/*}}"/outputs/{submission.app_id}-{submission.uid}'


def _check_bare(submission: Submission[Any], role: Role) -> None:
    """Refuses or warns about what only a container could give."""
    if workspace_is_in_image(role):
        raise UnsupportedError(
            f"role {role.name}: its workspace is in its image, so set the option `container`"
        )
    for mount in role.mounts:
        if not isinstance(mount, BindMount) or mount.read_only or mount.src_path != mount.dst_path:
            raise UnsupportedError(
                f"role {role.name}: mounts need an image and the option `container`"
            )
    if role.image and not _image_folder(role):
        submission.warn(f"role {role.name}: its image is not used without the option `container`")


def _image_folder(role: Role) -> str | None:
    image = role.image or ""
    return image if image.startswith("/") and not image.endswith((".sif", ".sqsh")) else None


def _batch_script(submission: Submission[Any], launch: Launch, folder: str, outage: str) -> str:
    app, options = submission.app, submission.options
    spares = [r.num_replicas - (r.min_replicas or r.num_replicas) for r in app.roles]
    checkpoint = app.checkpoint
    return "\n".join(
        [
            "#!/bin/bash",
            *launch.directives,
            # What differs between trials comes first, since a pack shares only the scripts' ends.
            f"name_run() {{ dir={folder} uid={submission.uid}",
            f"outputs={_output_folder(submission, 'dir')}; }}",
            scripts.VARIABLES,
            "unset -v $_names",
            "name_run",
            f"job={launch.job}",
            _array("roles", (role.name for role in app.roles)),
            _array("retries", (role.max_retries for role in app.roles)),
            _array("policies", (role.retry_policy.name for role in app.roles)),
            _array("spares", spares),
            _array("sidecars", (int(role.sidecar) for role in app.roles)),
            _array("_setup", options.setup),
            f"time_limit={math.ceil(app.time_limit or 0)}",
            f"overdue_message={shlex.quote(_overdue_message(app))}",
            f"checkpoint={checkpoint.signal if checkpoint else ''}",
            f"before={math.ceil(checkpoint.before) if checkpoint else 0}",
            f"max_continuations={checkpoint.max_continuations if checkpoint else 0}",
            f"max_interruptions={app.max_interruptions}",
            f"grace_period={options.grace_period}",
            f"outage={shlex.quote(outage)}",
            "",
            launch.functions.strip(),
            "",
            scripts.BATCH,
        ]
    )


def _overdue_message(app: AppDef) -> str:
    if app.checkpoint:
        limit = f" of {app.time_limit:g} s" if app.time_limit else ""
        return f"the app reached its time limit{limit} with no continuation left"
    overdue = Gang([], app.time_limit).time_passed(math.inf)
    return overdue.cause if isinstance(overdue, End) else ""


def _array(name: str, values: Iterable[object]) -> str:
    return f"{name}=({shlex.join(map(str, values))})"


def _role_script(submission: Submission[Any], role: Role, cwd: str | None) -> str:
    """With `cwd` None, a role that has no workspace starts where its container does."""
    lines = [
        "# Arguments: the job's folder, replica, attempt, rank 0's host, error file, [command].",
        _OWN_PATH,
        _OWN_VARIABLES,
    ]
    if cwd is None:  # see `find_program` in signals.sh
        lines.append(f'[ -n "$6" ] || true >"$1"/tokens/{shlex.quote(role.name)}"@$2@$3@up"')
    digest, root = snapshot_digest(role), _image_folder(role) if cwd else None
    if place := f'"$1"/work-{digest}' if digest else cwd:
        lines.append(f"cd {place} || exit 126")
    if digest:
        lines.append(_WORKSPACE_ON_PATH)
    values = {
        "app_id": submission.app_id,
        "replica_id": ShellExpression("${2}"),
        "rank0_env": RANK0_ENV,
        "img_root": root if root and not digest else ShellExpression("${6}"),
    }
    lines.append('set -- "$1" "$2" "$3" "$4" "$5" "$PWD" "$6"')
    given = dict(role.env)
    module_folders = take_module_folders(given)
    env = {
        "PYTHONUNBUFFERED": '"${PYTHONUNBUFFERED-1}"',
        ERROR_FILE_ENV: '"$5"',
        **{name: shell_word(value, values) for name, value in given.items()},
        **replica_env(replica_id='"$2"', attempt='"$3"', rank0_host='"$4"'),
        OUTPUT_ENV: _output_folder(submission, "1"),
    }
    odd = [f"{shlex.quote(k)}={env.pop(k)}" for k in [*filter(_NOT_EXPORTABLE.fullmatch, env)]]
    lines += [f"export {name}={word}" for name, word in env.items()]
    if digest and module_folders:
        lines.append(_IMPORT_FROM)
        for original, copy in module_folders:
            lines.append(f'_import_from {shlex.quote(original)} "$PWD"/{shlex.quote(copy)}')
    lines += [_OWN_ERROR_FILE] if role.env.get(ERROR_FILE_ENV) else []
    lines += [_OUTPUTS_NOT_MOUNTED] if cwd is None else []
    lines += _secret_lines(submission, role)
    command = [shell_word(word, values) for word in (role.entrypoint, *role.args)]
    if odd and "=" in role.entrypoint:
        raise UnsupportedError(
            f"role {role.name}: an entrypoint with '=' cannot be given variables with odd names"
        )
    prefix: Sequence[str] = ["/usr/bin/env", "--", *odd] if odd else []
    start = " ".join(["exec", *prefix, ""])
    # The command of `exec` comes as quoted words. Its errors must not be taken for the replica's.
    lines.append(f'[ -z "$7" ] || {{ unset {ERROR_FILE_ENV}; eval {shlex.quote(start)}"$7"; }}')
    return "\n".join([*lines, start + " ".join(command), ""])


def _secret_lines(submission: Submission[Any], role: Role) -> list[str]:
    """Lines that load the secrets. They run inside any container, so its runtime sees none."""
    names = submission.secrets.get(role.name, {})
    if odd := [name for name in names if _NOT_EXPORTABLE.fullmatch(name)]:
        raise UnsupportedError(
            f"role {role.name}: a shell cannot export {odd[0]!r}, and a secret is never passed "
            "on a command line; give it another name"
        )
    path = f'"$1"/secrets/{shlex.quote(role.name)}'
    gone = "its secrets were removed when the job ended: submit it again"
    lines = [
        f"[ -e {path} ] || {{ echo '{gone}' >&2; exit 126; }}",
        f". {path}",
        f"export ASYNCJOBX_SECRET_NAMES=' {' '.join(names)}'",
    ]
    return lines if names else []
