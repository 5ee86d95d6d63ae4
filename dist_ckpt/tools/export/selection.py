"""Which model of a checkpoint an export takes, and under which names."""

from __future__ import annotations

from typing import NamedTuple

from dist_ckpt.errors import UsageError, some
from dist_ckpt.format.keys import dotted, is_model_note_key, owner_of, path_of
from dist_ckpt.format.model_note import ModelNote
from dist_ckpt.format.tree import tag_of
from dist_ckpt.sources import contents
from dist_ckpt.sources.checkpoint import Checkpoint

_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Entries(NamedTuple):
    keys: dict[str, str]  # the exported names, and the tensor that each stands for
    others: list[str]  # the names of what is no dense tensor

    def under(self, path: str) -> Entries:
        prefix = f"{path}." if path else ""
        keys = {name.removeprefix(prefix): key for name, key in self.keys.items() if name.startswith(prefix)}
        return Entries(keys, [name.removeprefix(prefix) for name in self.others if name.startswith(prefix)])


class NotedModel(NamedTuple):
    """A transformers or PEFT model, and its path among the names of the object that has it."""

    note: ModelNote
    path: str

    @property
    def name(self) -> str:
        return f"{self.note.owner}/{self.path}" if self.path else self.note.owner

    def entries(self, checkpoint: Checkpoint, rank: int | None) -> Entries:
        return _unwrapped(entries_of(checkpoint, self.note.owner, rank)).under(self.path)

    def lies_in(self, name: str) -> bool:
        return f"{dotted(self.name)}.".startswith(f"{dotted(name)}.")


def modules_of(checkpoint: Checkpoint) -> list[str]:
    return [key for key, entry in checkpoint.contents.objects.items() if entry.kind == "module"]


def model_name(checkpoint: Checkpoint, only: tuple[str, ...]) -> str:
    if _part_of_module(checkpoint, one_name(only) or "") is None:
        contents.require_names([checkpoint], only)
    if only:
        return only[0]
    modules, named = modules_of(checkpoint), _named_model(checkpoint)
    if len(named or modules) == 1:
        return (named or modules)[0]
    choices = some(modules or checkpoint.contents.objects, 20)
    raise UsageError(f"Name the model with --only. {checkpoint.folder.url} has: {choices}.")


def one_name(only: tuple[str, ...]) -> str | None:
    if len(only) > 1:
        raise UsageError("This format holds one model. Give --only once, or use --format torch.")
    return only[0] if only else None


def entries_of(checkpoint: Checkpoint, model: str, rank: int | None) -> Entries:
    """`model` is a module, a state dict or an object that has one, or a part of any of these."""
    objects = checkpoint.contents.objects
    entry, owner = objects.get(model), owner_of(model, objects)
    keys, others = {}, []
    if entry is not None and entry.kind == "module":
        for name, key in contents.module_entries(checkpoint, model).items():
            tree = checkpoint.value(key, rank) if contents.is_value(checkpoint, key) else None
            if tag_of(tree) == "tensor" or contents.is_tensor(checkpoint, key):
                keys[name] = key if tree is None else tree["key"]
            else:
                others.append(name)
    elif part := _part_of_module(checkpoint, model):
        return entries_of(checkpoint, part[0], rank).under(part[1])
    elif contents.is_value(checkpoint, owner):
        inner = tuple(path_of(model)[len(path_of(owner)) :])
        for path, leaf in contents.leaves(checkpoint.value(owner, rank)):
            if path[: len(inner)] == inner:
                name = ".".join(path[len(inner) :]) or model
                if tag_of(leaf) == "tensor" and name not in keys:
                    keys[name] = leaf["key"]
                else:
                    others.append(name)
    return Entries(keys, others)


def noted_models(checkpoint: Checkpoint, rank: int | None) -> list[NotedModel]:
    keys = filter(is_model_note_key, checkpoint.value_keys())
    notes = [ModelNote.parse(key, checkpoint.value(key, rank)) for key in keys]
    models = [NotedModel(note, note.path) for note in notes if note.landmark is None]
    for owner in dict.fromkeys(note.owner for note in notes if note.landmark):
        held = [note for note in notes if note.owner == owner and note.landmark]
        models += _find_in_state_dict(held, list(_unwrapped(entries_of(checkpoint, owner, rank)).keys))
    return models


def choose_model(checkpoint: Checkpoint, models: list[NotedModel], only: tuple[str, ...]) -> NotedModel:
    name = one_name(only)
    places = [name] if name else _named_model(checkpoint)
    found = [model for model in models if not places or any(map(model.lies_in, places))]
    found = [one for one in found if not any(other.name != one.name and one.lies_in(other.name) for other in found)]
    if len(found) == 1:
        return found[0]
    if models:
        problem = "Name the model" if found else f"{some(places)} has no transformers or PEFT config. Name another"
        raise UsageError(f"{problem} with --only. {checkpoint.url} has: {some([one.name for one in models], 20)}.")
    raise UsageError(
        f"{checkpoint.url} has no transformers or PEFT config: it holds another kind of model, or was saved by "
        "dcp.save or an earlier dist_ckpt. Export it with --format safetensors, and add the config with "
        "model.config.save_pretrained(OUT). For a PEFT model, restore it and call save_pretrained."
    )


def _named_model(checkpoint: Checkpoint) -> list[str]:
    if "model" in checkpoint.contents.objects:
        return ["model"]
    return [key for key in modules_of(checkpoint) if path_of(key)[-1] == "model"]


def _part_of_module(checkpoint: Checkpoint, name: str) -> tuple[str, str] | None:
    """For model/backbone or model.backbone: the module's key, and the path within it."""
    for module in modules_of(checkpoint):
        if name not in checkpoint.contents.objects and name.startswith((f"{module}/", f"{module}.")):
            path = dotted(name[len(module) + 1 :])
            if any(entry.startswith(f"{path}.") for entry in contents.module_entries(checkpoint, module)):
                return module, path
    return None


def _unwrapped(entries: Entries) -> Entries:
    """A state dict that an object made itself has the names of the wrappers around its layers."""

    def plain(name: str) -> str:
        return ".".join(part for part in name.split(".") if part not in _WRAPPERS)

    return Entries({plain(name): key for name, key in entries.keys.items()}, list(map(plain, entries.others)))


def _find_in_state_dict(notes: list[ModelNote], names: list[str]) -> list[NotedModel]:
    """If several models that an object refers to fit one place in its state dict, the attribute's name decides."""
    fitting: dict[str, list[ModelNote]] = {}
    for note in notes:
        for name in names:
            if f".{name}".endswith(f".{note.landmark}"):
                fitting.setdefault(f".{name}".removesuffix(f".{note.landmark}")[1:], []).append(note)
    models = []
    for path, candidates in fitting.items():
        named = [note for note in candidates if note.path.rpartition(".")[2] == path.rpartition(".")[2]]
        if len(named or candidates) == 1:
            models.append(NotedModel((named or candidates)[0], path))
    return models
