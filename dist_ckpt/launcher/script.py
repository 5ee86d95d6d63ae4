"""The script that `resume` starts: the one typed, or the one that a checkpoint recorded."""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass

from dist_ckpt.errors import UsageError
from dist_ckpt.format.manifest import Command

_WAY_OUT = "Give the script and its arguments after `--`."


@dataclass(frozen=True)
class Script:
    arguments: list[str]  # a path or "-m" and a module, then the script's own
    folder: str | None = None  # set only if the command was recorded

    @staticmethod
    def typed(arguments: list[str]) -> Script:
        program = arguments[0]
        if program.startswith("-") and not _names_module(arguments):
            raise UsageError(
                f"After `--` comes a script, or -m and a module, not {program!r}. torchrun reads its other options "
                "from the environment: PET_TEE=3 stands for --tee=3."
            )
        is_path = program != "-m" and not any(os.environ.get(name) for name in ("PET_NO_PYTHON", "PET_MODULE"))
        if is_path and not os.path.exists(program):
            hint = " Leave it out: torchrun starts Python itself." if program.startswith(("python", "torchrun")) else ""
            raise UsageError(f"There is no script {program!r} in {os.getcwd()}.{hint}")
        return Script(arguments)

    @staticmethod
    def recorded(command: Command | None) -> Script:
        """Whoever can write to the store chose this text, so nothing in it may become an option of torchrun's."""
        if command is None or not command.arguments:
            raise UsageError(f"No command is recorded in this run. {_WAY_OUT}")
        arguments, folder = command.arguments, command.folder
        shown = f"The recorded command is `{shlex.join(arguments)}`"
        if command.redacted:
            raise UsageError(f"{shown}. Its secrets were not recorded, so it cannot be run. {_WAY_OUT}")
        is_path = os.path.isabs(arguments[0])
        if not ((is_path or _names_module(arguments)) and os.path.isabs(folder)) or "\0" in "".join(arguments):
            raise UsageError(f"{shown}, which is not how a job records its script. {_WAY_OUT}")
        if not os.path.isdir(folder):
            raise UsageError(f"{shown}, but its folder {folder} is not on this machine. {_WAY_OUT}")
        if is_path and not os.path.isfile(arguments[0]):
            raise UsageError(f"{shown}, but that script is not on this machine. {_WAY_OUT}")
        return Script(arguments, folder)

    def for_torchrun(self) -> list[str]:
        """Without the `--`, torchrun would refuse a script's --run as an ambiguous abbreviation of its own options."""
        return ["--module", "--", *self.arguments[1:]] if self.arguments[0] == "-m" else ["--", *self.arguments]


def _names_module(arguments: list[str]) -> bool:
    return arguments[0] == "-m" and len(arguments) > 1 and arguments[1][:1] not in ("", "-")
