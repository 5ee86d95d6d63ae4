"""The note that says how transformers or PEFT builds a model that is in the state."""

from __future__ import annotations

import json
from typing import Any

import msgspec

from dist_ckpt.errors import CorruptCheckpointError
from dist_ckpt.format.tree import Tree


class ModelNote(msgspec.Struct, omit_defaults=True):
    owner: str  # the key of the object that is the model, or has it
    path: str = ""  # of the model within that object
    landmark: str | None = None  # if the object is no module: one weight's name, to find the model in its state dict
    problem: str = ""  # the error that kept the rest from being stored
    left_out: list[str] = []  # settings that are secret, or that JSON cannot hold

    config: dict[str, Any] | None = None
    generation_config: dict[str, Any] | None = None
    tied: dict[str, str] = {}  # the weights that `from_pretrained` ties, and to which

    adapters: dict[str, dict[str, Any]] = {}  # each one's config
    adapter_prefix: str = ""  # what PEFT's files have in front of the model's names
    containers: list[str] = []  # the attributes whose entries are named after adapters
    embeddings: list[str] = []  # the paths of the input and the output embedding
    is_resized: bool = False  # whether the vocabulary is known to differ from the base model's

    def text(self) -> str:
        """It is stored as one string, so that no reader takes a setting for a tagged value."""
        return json.dumps(msgspec.to_builtins(self), separators=(",", ":"))

    @staticmethod
    def parse(key: str, tree: Tree) -> ModelNote:
        try:
            return msgspec.convert(json.loads(tree), ModelNote)
        except (TypeError, ValueError, RecursionError, msgspec.ValidationError) as error:
            raise CorruptCheckpointError(f"The stored value {key!r} is malformed: {error}.") from None
