"""A role's command within SageMaker's limits: 100 strings of 256 characters, on one line each."""

from __future__ import annotations

import re
from typing import NamedTuple

from asyncjobx import Role, UnsupportedError
from asyncjobx.plugins import RoleCommand, ShellExpression
from asyncjobx_aws.render import NCCL_INTERFACE

FAILED_REPLICA = re.compile(r" ?\[asyncjobx replica (\d{1,5})\]")

_MAX_WORDS, _MAX_WORD = 100, 256
_MAX_VALUE = 512  # of a variable
_MAX_VARIABLES = 90  # of 100; the rest are left to overlays
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,511}")
# Line ends do not match the service's pattern, and it may count other characters twice.
_AWKWARD = re.compile("[\n\r\x85\u2028\u2029\U00010000-\U0010ffff]")
_JOIN_AND_RUN = ["/bin/sh", "-c", 'eval "$(IFS=; printf %b "$*")"', "sh"]

# Instances are named algo-1 to algo-N, and only this file tells each which it is.
_FIND_HOST = (
    '_config=$(cat "${SM_INPUT_CONFIG_DIR:-/opt/ml/input/config}/resourceconfig.json") || exit; '
    '_host=${_config#*\\"current_host\\"}; _host=${_host#*algo-}; _host=${_host%%\\"*}'
)
# Only this interface leads to the other instances, and NCCL may pick another.
_SET_INTERFACE = (
    'case $_config in *\\"network_interface_name\\"*) '
    '_name=${_config#*\\"network_interface_name\\"*\\"}; '
    f'export {NCCL_INTERFACE}="${{_name%%\\"*}}";; esac'
)
# SageMaker does not say which instance failed, but it quotes that instance's failure file.
_RUN_AND_REPORT = (
    "({script}) & _pid=$!; trap 'kill $_pid' TERM; wait $_pid; _code=$?; "
    "while kill -0 $_pid 2>/dev/null; do wait $_pid; _code=$?; done; "
    '[ $_code = 0 ] || printf " [asyncjobx replica %s]" $((_host - 1)) '
    '2>/dev/null >>"${{SM_OUTPUT_DIR:-/opt/ml/output}}/failure"; exit $_code'
)


class Command(NamedTuple):
    entrypoint: list[str]
    arguments: list[str]
    env: dict[str, str]


def container_command(
    role: Role, app_id: str, *, make_output_dir: bool, set_interface: bool
) -> Command:
    """The command as it is where that fits; else a shell joins it from pieces."""
    taken: list[str] = []

    def service_takes(name: str, value: str) -> bool:
        fits = _VARIABLE.fullmatch(name) and len(value.encode("utf-16-le")) <= 2 * _MAX_VALUE
        if fits and len(taken) < _MAX_VARIABLES - 4:  # four are the replica's own
            taken.append(name)
            return True
        return False

    several = role.num_replicas > 1
    start = RoleCommand.render(
        role,
        app_id,
        replica_id=ShellExpression("$((_host - 1))") if several else "0",
        attempt="0",
        rank0_host="algo-1" if several else "localhost",
        backend_takes=service_takes,
        make_output_dir=make_output_dir,
    )
    if start.argv and len(start.argv) <= _MAX_WORDS and all(map(_is_plain, start.argv)):
        return Command(start.argv[:1], start.argv[1:], start.env)
    script = start.script
    if several:
        setup = f"{_FIND_HOST}; {_SET_INTERFACE}" if set_interface else _FIND_HOST
        script = f"{setup}; {_RUN_AND_REPORT.format(script=script)}"
    script = _AWKWARD.sub(_octal, script.replace("\\", "\\\\"))
    pieces = [script[at : at + _MAX_WORD] for at in range(0, len(script), _MAX_WORD)]
    if len(pieces) > _MAX_WORDS:
        raise UnsupportedError(
            f"role {role.name}: the command and its long variables take {len(script):,} "
            f"characters, and SageMaker takes {_MAX_WORDS} arguments of {_MAX_WORD}; "
            "move some into a file in the workspace"
        )
    return Command([*_JOIN_AND_RUN], pieces, start.env)


def _is_plain(word: str) -> bool:
    return 0 < len(word) <= _MAX_WORD and not _AWKWARD.search(word)


def _octal(character: re.Match[str]) -> str:
    return "".join(f"\\0{byte:03o}" for byte in character[0].encode())
