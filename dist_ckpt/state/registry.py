"""Users' own types in the value tree. A checkpoint names a type, and only the running program says what that is."""

from __future__ import annotations

import dataclasses
import enum
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from dist_ckpt.errors import UsageError

T = TypeVar("T")


class Codec(NamedTuple):
    name: str
    cls: type
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


BY_TYPE: dict[type, Codec] = {}
BY_NAME: dict[str, Codec] = {}


def register_type(
    cls: type[T],
    *,
    name: str | None = None,
    encode: Callable[[T], Any] | None = None,
    decode: Callable[[Any], T] | None = None,
) -> type[T]:
    """Allow instances of a class to be saved in checkpoints. This also works as a class decorator.

    Checkpoints contain no pickles, so a value of an unknown class is refused with `UnsupportedStateError`. Register
    the class on every rank before saving, and again in any program that restores the value. A dataclass, a named
    tuple or an enum needs only `cls`. Any other class needs both `encode` and `decode`.

    Args:
        cls: The class. Its subclasses are not covered, and must be registered separately.
        name: The name under which checkpoints store the type. By default it is the class's name without its module,
            so the class may move to another module. If you rename the class, pass its old name here.
        encode: A function that turns an instance into values that can be saved, such as numbers, strings, tensors,
            and lists or dicts of them.
        decode: A function that builds an instance from what `encode` returned.

    Returns:
        The class `cls`, unchanged.

    Raises:
        UsageError: `cls` is not a class, `encode` or `decode` is needed and missing, or another class is already
            registered under the same name.

    Example:
        @register_type
        @dataclasses.dataclass(frozen=True)
        class Phase:
            name: str
            until: int

        register_type(slice, encode=lambda part: (part.start, part.stop, part.step), decode=lambda ends: slice(*ends))

        curriculum = {"phase": Phase("warm-up", 1000), "window": slice(0, 128)}
        with Checkpointer("runs/gpt", {"curriculum": curriculum}) as ckpt:
            ckpt.restore()
            ckpt.save(100)
    """
    if not isinstance(cls, type):
        raise UsageError(f"register_type takes a class, not {cls!r}.")
    if encode is None and decode is None:
        encode, decode = _default_codec(cls)
    if encode is None or decode is None:
        raise UsageError(f"Give both encode= and decode= for {cls.__name__}.")
    codec = Codec(name or cls.__name__, cls, encode, decode)
    other = BY_NAME.get(codec.name, codec).cls
    if (other.__module__, other.__qualname__) != (cls.__module__, cls.__qualname__):
        raise UsageError(f"The name {codec.name!r} is taken by {other.__module__}.{other.__qualname__}. Pass name=.")
    BY_TYPE[cls] = BY_NAME[codec.name] = codec
    return cls


def attributes_of(instance: Any) -> dict[str, Any]:
    """A dataclass's fields, which may be slots, and whatever else was set on it."""
    fields = dataclasses.fields(instance) if dataclasses.is_dataclass(instance) else ()
    return {**{field.name: getattr(instance, field.name) for field in fields}, **getattr(instance, "__dict__", {})}


def imported_class(module: str, name: str, base: type = object) -> type | None:
    """A class that the program has defined already. Nothing is imported, and no module's `__getattr__` runs."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, base):
        return found
    # It was defined inside a function, or it has moved to another module.
    classes: list[type] = [base]
    seen: set[int] = set()
    for cls in classes:
        children: list[type] = type.__subclasses__(cls)
        fresh = [one for one in children if id(one) not in seen]
        seen.update(map(id, fresh))
        classes += fresh
    named = [cls for cls in classes if cls.__qualname__ == name]
    if exact := [cls for cls in named if cls.__module__ == module]:
        return exact[-1]
    return named[0] if len(named) == 1 and base is not object else None


def record_codec(cls: type | None) -> Codec | None:
    """For an enum, a named tuple or a dataclass, which can be rebuilt without running its constructor."""
    if cls is None or hasattr(cls, "__del__"):
        return None
    encode, decode = _default_codec(cls)
    if encode is None or decode is None:
        return None
    if issubclass(cls, tuple) and not issubclass(cls, enum.Enum):
        names = cls._fields  # type: ignore[attr-defined]
        return Codec(cls.__qualname__, cls, encode, lambda fields: tuple.__new__(cls, [fields[name] for name in names]))
    return Codec(cls.__qualname__, cls, encode, decode)


def _default_codec(cls: Any) -> tuple[Callable[[Any], Any] | None, Callable[[Any], Any] | None]:
    if issubclass(cls, enum.Enum):
        return lambda member: member.value, cls
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return lambda instance: dict(instance._asdict()), lambda fields: cls(**fields)
    if not dataclasses.is_dataclass(cls):
        return None, None

    def build(attributes: dict[str, Any]) -> Any:
        missing = [field.name for field in dataclasses.fields(cls) if field.name not in attributes]
        if missing:
            raise ValueError(f"the checkpoint lacks the fields {missing}")
        instance = object.__new__(cls)  # type: ignore[arg-type]  # __post_init__ has had its effect already
        for name, value in attributes.items():
            object.__setattr__(instance, name, value)
        return instance

    return attributes_of, build
