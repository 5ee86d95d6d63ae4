"""The names that other tools give to their checkpoints."""

from __future__ import annotations

import re
from collections.abc import Iterable

from dist_ckpt.format.names import CheckpointId

_NUMBERED = re.compile(
    r"(?:checkpoint|ckpt|step|global_step|epoch|iter)[-_=]?([0-9]{1,18})(?:.*\.(?:pt|pth|ckpt|safetensors))?"
)
_SINGLE = re.compile(
    r"(?:model\.safetensors|pytorch_model\.bin)(?:\.index\.json)?|(?:last|checkpoint|ckpt)\.(?:pt|pth|ckpt)"
)


def others_checkpoints(names: Iterable[str]) -> list[str]:
    """Those of a folder's names that look like another tool's checkpoints, with the likely newest last."""
    found = []
    for name in names:
        if (numbered := _NUMBERED.fullmatch(name)) and not CheckpointId.parse(name):
            found.append((int(numbered[1]), name))
        elif _SINGLE.fullmatch(name):
            found.append((-1, name))
    return [name for _, name in sorted(found)]
