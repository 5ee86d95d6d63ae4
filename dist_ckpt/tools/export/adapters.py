"""Which of a PEFT model's weights belong in an adapter's file, and under which names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from dist_ckpt.errors import UsageError
from dist_ckpt.format.model_note import ModelNote

# The methods whose files hold weights as they are. PEFT computes the others' from the live model.
_LAYER_METHODS = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "HRA", "FOURIERFT", "LN_TUNING")
_PROMPT_METHODS = ("PROMPT_TUNING", "PREFIX_TUNING")
_EMBEDDING_NAMES = ("embed_tokens", "lm_head")  # the only ones that PEFT recognizes among the targets


def adapter_keys(note: ModelNote, adapter: str, keys: Mapping[str, str]) -> dict[str, str]:
    """`keys` has the names of the whole model's state dict."""
    config = note.adapters[adapter]
    method = config.get("peft_type")
    is_computed = config.get("prefix_projection") or (method == "ADALORA" and config.get("rank_pattern"))
    if is_computed or method not in (*_LAYER_METHODS, *_PROMPT_METHODS):
        raise UsageError(
            f"The file of the adapter {adapter!r} ({method}) can be made only by PEFT, from a live model. "
            "Restore the checkpoint, and call the model's save_pretrained."
        )
    holders = "|".join(map(re.escape, [*note.containers, "modules_to_save"]))
    owned = re.compile(rf"(.*\.(?:{holders}))\.({'|'.join(map(re.escape, note.adapters))})(\..*)?")
    embeddings = tuple(f"{path}." for path in _embeddings_to_save(note, config, keys))
    adapted = {match[1].rpartition(".")[0] for name in keys if (match := owned.fullmatch(name))}
    found: dict[str, str] = {}
    for name, key in keys.items():
        match = owned.fullmatch(name)
        if match and match[2] != adapter:
            continue
        if match:
            found.update(_own_weight(match[1], match[3] or "", key, found))
        elif method in _PROMPT_METHODS and name == f"prompt_encoder.{adapter}.embedding.weight":
            found["prompt_embeddings"] = key
        elif name.startswith(embeddings) or _is_trained_bias(name, config, adapted):
            found[name] = key
    return {note.adapter_prefix + name: key for name, key in found.items()}


def _own_weight(container: str, rest: str, key: str, found: Mapping[str, str]) -> dict[str, str]:
    layer, _, attribute = container.rpartition(".")
    if attribute == "modules_to_save":
        return {layer + rest: key}
    if attribute == "lora_magnitude_vector":  # DoRA's was a bare parameter once, and the file keeps that name
        return {container: key}
    is_tied = attribute == "trainable_tokens_delta" and key in found.values()
    return {} if is_tied or attribute in ("ranknum", "trainable_tokens_original") else {container + rest: key}


def _is_trained_bias(name: str, config: Mapping[str, Any], adapted: set[str]) -> bool:
    bias = str(config.get("bias", "none"))
    if bias.endswith("_only"):
        return name.endswith(".base_layer.bias") and name.removesuffix(".base_layer.bias") in adapted
    return bias == "all" and name.endswith(".bias")


def _embeddings_to_save(note: ModelNote, config: Mapping[str, Any], keys: Mapping[str, str]) -> list[str]:
    """The base model's own embeddings go with an adapter that targets them, or whose vocabulary was resized."""
    adapted = [path for path in note.embeddings if f"{path}.base_layer.weight" in keys]
    targets = config.get("target_modules") or ()
    if isinstance(targets, str):
        targets = [path.rpartition(".")[2] for path in adapted]
    is_targeted = any(name in targets for name in _EMBEDDING_NAMES) and config.get("trainable_token_indices") is None
    if note.is_resized:
        return note.embeddings
    return [f"{path}.base_layer" for path in adapted] if is_targeted else []
