"""The keys under which state is stored. A key is a path of escaped names, so any other "%" is the library's."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable
from urllib.parse import unquote

from dist_ckpt.errors import some

GLOBAL_RNG = "%rng"
DCP_INDEX = "%dcp"
ZEROS = "%zeros"  # for each rank, the tensors that it held as zeros while another rank may have worked on them
_MODEL_NOTES = "%pretrained"
_NOT_TEXT = "%#"


def join_key(parent: str, name: str) -> str:
    if "/" in name or "%" in name:
        name = name.replace("%", "%25").replace("/", "%2F")
    return f"{parent}/{name}" if parent else name


def child_key(parent: str, name: object) -> str:
    """For a dict key of any type."""
    return join_key(parent, name) if type(name) is str and is_utf8(name) else f"{parent}/{unnamed(ascii(name))}"


def item_key(parent: str, index: int) -> str:
    return f"{parent}/{index}"


def reserved_key(parent: str, name: str) -> str:
    return f"{parent}/%{name}"


def unnamed(label: str) -> str:
    """What stands in a key for something that has no name of its own."""
    return _NOT_TEXT + join_key("", label)


def ranks_key(owner: str) -> str:
    """Its holders are the ranks that had a `PerRank` object."""
    return f"{owner}/%ranks"


def unsaved_key(module: str, buffer: str) -> str:
    """For a few values of a buffer that is not saved. It lies outside the module, where no reader looks for entries."""
    return join_key(f"%unsaved/{module}", buffer)


def model_note_key(owner: str, path: str) -> str:
    """For the config of the transformers or PEFT model at `path` in an object. It too lies outside the object."""
    return child_key(f"{_MODEL_NOTES}/{owner}", f".{path}")


def is_model_note_key(key: str) -> bool:
    return is_under(key, _MODEL_NOTES)


def subclass_key(tensor: str) -> str:
    """For the record of a tensor that is of a subclass."""
    return f"{tensor}/%subclass"


def is_subclass_key(key: str) -> bool:
    return key.endswith("/%subclass")


def part_key(tensor: str, name: str, *, is_own: bool) -> str:
    """For an inner tensor of a subclass. Those that are always stored per rank have keys of their own."""
    return join_key(reserved_key(tensor, "rows" if is_own else "parts"), name)


def is_inner_key(key: str) -> bool:
    """Whether it is the record or an inner tensor of a subclass."""
    return is_subclass_key(key) or "/%parts/" in key or "/%rows/" in key


def inner_optimizer_key(optimizer: str, attribute: str) -> str:
    return f"{optimizer}/%inner/{attribute}"


def group_key(optimizer: str, index: int, parameters: list[str]) -> str:
    return f"{optimizer}/groups/{parameters[0] if parameters else f'%empty{index}'}"


def state_key(optimizer: str, parameter: str) -> str:
    return f"{optimizer}/state/{parameter}"


def stray_key(optimizer: str, parameter: str) -> str:
    """For a parameter that no other object has."""
    return f"{optimizer}/params/{parameter}"


def split_key(key: str) -> tuple[str, str]:
    parent, _, name = key.rpartition("/")
    return parent, unquote(name)


def path_of(key: str) -> list[str]:
    """The names in a key, still escaped."""
    return key.split("/")


def dict_path(key: str) -> list[str | int]:
    """The dict keys that a key was made from."""
    return [int(one[2:]) if one[:2] == _NOT_TEXT and one[2:].isdecimal() else unquote(one) for one in path_of(key)]


def dotted(key: str) -> str:
    return unquote(key.replace("/", "."))


def owner_of(key: str, objects: Container[str]) -> str:
    """The object that a key is part of, or its first name if it is no object's."""
    while key not in objects and "/" in key:
        key = key.rpartition("/")[0]
    return key


def is_under(key: str, parent: str) -> bool:
    return key == parent or key.startswith(parent + "/")


def is_chosen(key: str, only: Iterable[str] | None) -> bool:
    return only is None or any(is_under(key, name) for name in only)


def is_note_key(key: str) -> bool:
    """Whether it only helps to check, place or export the state, and is no part of it."""
    is_for_restore = is_ranks_key(key) or key == ZEROS or is_under(key, "%unsaved") or key.endswith("/%share")
    return is_for_restore or is_model_note_key(key)


def is_ranks_key(key: str) -> bool:
    return key.endswith("/%ranks")


def is_group_key(key: str, optimizer: str | None = None) -> bool:
    return "/groups/" in key if optimizer is None else key.startswith(f"{optimizer}/groups/")


def is_step_key(key: str) -> bool:
    """Whether it lies as deep as an optimizer's count for one parameter, and is named like one."""
    return key.endswith("/step") and key.count("/") > 2


def is_utf8(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)


def public_name(key: str) -> str:
    return key.replace(GLOBAL_RNG, "rng")


def describe_keys(keys: Collection[str]) -> str:
    """For a message, without the keys that lie inside another."""
    outer = [key for key in sorted(keys) if not any(key[:end] in keys for end, c in enumerate(key) if c == "/")]
    return some(key.replace("/groups/", "'s parameter group that begins with ") for key in outer)
