"""What a value is taken apart into."""

from typing import Any

#: A kind, details and contents. Without a kind, the value is stored as its contents.
Parts = tuple[str | None, object, object]


def exactly(part: Any, *types: type) -> Any:
    """Checks a part of a stored row before its methods are called, which could be anything."""
    if type(part) not in types:
        raise TypeError(f"a stored row has a {type(part).__name__} in place of {types[0].__name__}")
    return part


def type_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
