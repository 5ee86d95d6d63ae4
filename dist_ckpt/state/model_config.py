"""What a transformers or PEFT model needs, beside its weights, to be built again. Neither library is imported."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from dist_ckpt.events import log
from dist_ckpt.format.keys import model_note_key
from dist_ckpt.format.model_note import ModelNote
from dist_ckpt.format.tree import tensor_nodes
from dist_ckpt.state.capture import Capture
from dist_ckpt.state.held import held_by
from dist_ckpt.state.module_names import ModuleNames
from dist_ckpt.state.storable import storable


def capture(out: Capture, objects: Mapping[str, Any]) -> None:
    """`objects` are those of the state, by key. No failure here may cost a checkpoint."""
    if not _loaded_class("transformers.modeling_utils", "PreTrainedModel"):  # PEFT imports it too
        return
    seen = {id(obj) for obj in objects.values()}
    for key, obj in objects.items():
        try:
            for attribute, root in _modules_of(out, key, obj, seen):
                for path, model in _models_in(root):
                    note = _note(key, model)
                    plain = _plain_path(root, path)
                    if attribute is None:
                        note.path = plain
                    else:
                        note.path = ".".join(filter(None, (attribute, plain)))
                        note.landmark = _first_weight(model)
                    out.add_tree(model_note_key(key, note.path), note.text())
        except Exception as error:
            _warn(key, type(error).__name__)


def _loaded_class(module: str, name: str) -> Any:
    """Nothing is an instance of the empty tuple, which stands for a class whose library is not in use."""
    return getattr(sys.modules.get(module), name, ())


def _modules_of(out: Capture, key: str, obj: Any, seen: set[int]) -> Iterator[tuple[str | None, nn.Module]]:
    """The object itself, or the modules that it refers to if it has a state dict with tensors."""
    if isinstance(obj, nn.Module):
        yield None, obj
    elif key in out.values and out.objects[key].kind == "stateful" and any(tensor_nodes(out.values[key].tree)):
        for attribute, held in held_by(obj).items():
            if isinstance(held, nn.Module) and id(held) not in seen:
                yield attribute, held


def _models_in(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The outermost models, and the PEFT models inside those."""
    pretrained = _loaded_class("transformers.modeling_utils", "PreTrainedModel")
    peft = _loaded_class("peft.peft_model", "PeftModel")
    stack, visited = [("", root, False)], set()
    while stack:
        path, module, is_inner = stack.pop()
        if id(module) in visited:
            continue
        visited.add(id(module))
        if isinstance(module, peft) or (isinstance(module, pretrained) and _adapter_containers(module)):
            yield path, module
            continue
        if isinstance(module, pretrained) and not is_inner:
            yield path, module
            is_inner = True
        if peft or not is_inner:
            stack += [(f"{path}{name}.", child, is_inner) for name, child in module.named_children()][::-1]


def _plain_path(root: nn.Module, path: str) -> str:
    return ModuleNames(root).locate(path).plain_name.removesuffix(".")


def _first_weight(model: nn.Module) -> str:
    names = (name for name, _ in model.named_parameters() if not name.endswith("_flat_param"))
    return ModuleNames(model).locate(next(names, "")).plain_name


def _note(key: str, model: Any) -> ModelNote:
    note = ModelNote(key)
    try:
        if isinstance(model, _loaded_class("peft.peft_model", "PeftModel")):
            _describe_adapters(note, model, model.get_base_model())
        elif _adapter_containers(model):  # from `add_adapter`, which wraps nothing
            _describe_adapters(note, model, model)
            note.adapter_prefix = "base_model.model."
        else:
            _describe_model(note, model)
    except Exception as error:
        _warn(key, type(error).__name__)
        return ModelNote(key, problem=type(error).__name__)  # its message may quote a secret
    return note


def _describe_model(note: ModelNote, model: Any) -> None:
    note.config = storable(model.config.to_diff_dict(), note.left_out)
    note.config["architectures"] = [_own_class(model).__name__]
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        settings = model.generation_config.to_diff_dict()
        settings.pop("compile_config", None)
        note.generation_config = storable(settings, note.left_out)
    if getattr(model.config, "tie_word_embeddings", True):
        note.tied = {str(name): str(source) for name, source in getattr(model, "all_tied_weights_keys", {}).items()}


def _describe_adapters(note: ModelNote, model: Any, base: Any) -> None:
    base = next(module for module in base.modules() if not _is_wrapper(module))
    for name, config in model.peft_config.items():
        settings = note.adapters[name] = storable(config.to_dict(), note.left_out)
        if not settings.get("base_model_name_or_path"):
            settings |= storable({"base_model_name_or_path": vars(base).get("name_or_path") or None}, note.left_out)
        if settings.get("task_type") is None:
            own = _own_class(base)
            settings["auto_mapping"] = {"base_model_class": own.__name__, "parent_library": own.__module__}
    note.containers = _adapter_containers(model)
    if isinstance(base, _loaded_class("transformers.modeling_utils", "PreTrainedModel")):
        note.embeddings = _embeddings(model, base)
        published = _published_vocabulary(vars(base).get("name_or_path") or "")
        note.is_resized = published is not None and published != getattr(base.config, "vocab_size", published)


def _adapter_containers(model: Any) -> list[str]:
    """The attributes, such as lora_A, under which PEFT's layers keep something for each adapter."""
    layer = _loaded_class("peft.tuners.tuners_utils", "BaseTunerLayer")
    if not (layer and getattr(model, "peft_config", None)):
        return []
    layers = (module for module in model.modules() if isinstance(module, layer))
    return sorted({name for module in layers for name in module._modules} - {"base_layer"})


def _embeddings(model: nn.Module, base: Any) -> list[str]:
    try:
        layers = {id(base.get_input_embeddings()), id(base.get_output_embeddings())}
    except (NotImplementedError, AttributeError):  # it takes no tokens
        return []
    return [_plain_path(model, f"{path}.") for path, module in model.named_modules() if id(module) in layers]


@functools.cache
def _published_vocabulary(name: str) -> int | None:
    """Its size in the base model's folder, or in the local cache of the Hub. The network is never asked."""
    try:
        path = os.path.join(name, "config.json")
        if not (name and os.path.isfile(path)):
            path = sys.modules["huggingface_hub"].try_to_load_from_cache(name, "config.json")
        with open(path, "rb") as file:
            return int(json.load(file)["vocab_size"])
    except (OSError, ValueError, TypeError, LookupError):
        return None


def _is_wrapper(module: nn.Module) -> bool:
    return not {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}.isdisjoint(module._modules)


def _own_class(model: nn.Module) -> type:
    """FSDP2 gives a module a new class, which has one of FSDP2's among its bases."""
    classes = type(model).__mro__
    return next(cls for cls in classes if not any(c.__module__.startswith("torch.distributed") for c in cls.__mro__))


@functools.cache
def _warn(key: str, cause: str) -> None:
    log.warning("The config of %s cannot be stored (%s), so `export --format hf` will not work for it.", key, cause)
