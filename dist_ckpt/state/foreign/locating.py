"""Which entry of another tool's dict is meant for which live object."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from dist_ckpt.errors import UsageError, some
from dist_ckpt.format.keys import child_key, dict_path, dotted, is_chosen
from dist_ckpt.sources.foreign.catalog import FileTensor, Unreadable

_USUAL_NAMES = {
    "module": ("model", "state_dict", "model_state_dict", "model_state", "module", "net"),
    "optimizer": ("optimizer", "optim", "opt", "optimizer_state_dict", "optimizer_state", "optimizer_states"),
    "scheduler": ("scheduler", "lr_scheduler", "scheduler_state_dict", "lr_scheduler_state_dict", "lr_schedulers"),
}
_ABSENT = object()


class Located(NamedTuple):
    values: dict[str, Any]  # by the keys of live objects
    others: list[str]  # the keys of what is meant for none of them
    is_bare: bool  # whether there is nothing but weights


def locate(state: dict[Any, Any], kinds: Mapping[str, str], only: Collection[str] | None, url: str) -> Located:
    """`kinds` has the kind of each live object, by its key."""
    names = {dict_path(key)[0] for key in kinds}
    state = _unwrapped(state, names)
    values = {key: found for key in kinds if (found := _at(state, key)) is not _ABSENT}
    values = {key: one for key, one in values.items() if kinds[key] != "module" or isinstance(one, dict)}
    rest = {name: value for name, value in state.items() if child_key("", name).lstrip("/") not in values}
    for kind, usual in _USUAL_NAMES.items():
        chosen = [key for key in kinds if kinds[key] == kind and is_chosen(key, only)]
        for key in (key for key in chosen if key not in values):
            for name in (f"{key}_state_dict", *(usual if len(chosen) == 1 else ())):
                one = rest.get(name)
                one = one[0] if isinstance(one, list) and len(one) == 1 else one  # as Lightning has it
                if isinstance(one, dict) and name not in names and key not in values:
                    values[key] = one
                    del rest[name]
    modules = [key for key in kinds if kinds[key] == "module"]
    chosen = [key for key in modules if is_chosen(key, only)]
    weights = {name: value for name, value in rest.items() if isinstance(name, str) and _is_weight(name, value)}
    has_others = any(not _is_note(value) for name, value in rest.items() if name not in weights) or bool(values)
    has_weights = any(not _is_note(value) or not has_others for value in weights.values())
    if has_weights and chosen and not values.keys() & set(modules):
        values |= _share_out(weights, chosen, url)
        rest = {name: value for name, value in rest.items() if name not in weights}
        return Located(values, list(_others(rest, "", values)), not has_others)
    return Located(values, list(_others(rest, "", values)), False)


def _unwrapped(state: dict[Any, Any], names: Collection[object]) -> dict[Any, Any]:
    """DCP's tutorial keeps everything in one `Stateful` named "app"."""
    inner = [name for name, value in state.items() if not _is_note(value)]
    if len(inner) == 1 and inner[0] not in names and isinstance(content := state[inner[0]], dict):
        is_outer = any(isinstance(content.get(name), dict) for name in (*names, *_USUAL_NAMES["module"]))
        return content if is_outer else state
    return state


def _at(state: Any, key: str) -> Any:
    for step in dict_path(key):
        if isinstance(state, list | tuple) and str(step).isdecimal() and int(step) < len(state):
            state = state[int(step)]
        elif isinstance(state, dict) and (step in state or str(step) in state):
            state = state[step if step in state else str(step)]
        else:
            return _ABSENT
    return state


def _is_weight(name: str, value: Any) -> bool:
    return (
        isinstance(value, FileTensor)
        or name.endswith("_extra_state")
        or (isinstance(value, Unreadable) and "." in name)
    )


def _is_note(value: Any) -> bool:
    """A number or a text, such as the epoch. No object of a state could be restored from it."""
    if isinstance(value, FileTensor):
        return not value.shape
    return not isinstance(value, Unreadable) and not (isinstance(value, dict | list | tuple) and value)


def _share_out(weights: dict[str, Any], modules: list[str], url: str) -> dict[str, Any]:
    """An export of several modules has each one's name in front of its weights."""
    if len(modules) == 1:
        return {modules[0]: weights}
    prefixes = {key: f"{dotted(key)}." for key in modules}
    shares = {
        key: {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
        for key, prefix in prefixes.items()
    }
    if not all(shares.values()) or sum(map(len, shares.values())) != len(weights):
        raise UsageError(
            f"{url} holds bare weights, and the state has several modules: {some(modules)}. "
            f"Say which one gets them, as in only={modules[0]!r}."
        )
    return shares


def _others(node: Any, parent: str, values: Collection[str]) -> Iterator[str]:
    for name, value in node.items() if isinstance(node, dict) else ((str(at), one) for at, one in enumerate(node)):
        key = child_key(parent, name).lstrip("/")
        if key in values or _is_note(value) or (key == "train_state" and _is_step_only(value)):
            continue
        if isinstance(value, dict | list | tuple) and any(one.startswith(f"{key}/") for one in values):
            yield from _others(value, key, values)
        else:
            yield key


def _is_step_only(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"step"}
