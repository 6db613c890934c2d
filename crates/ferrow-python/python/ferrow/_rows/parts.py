"""What a value is taken apart into."""

from typing import Any

#: A kind, details and contents. Without a kind, the value is stored as its contents.
Parts = tuple[str | None, object, object]


def exactly(part: Any, *types: type) -> Any:
    """Checks a part of a stored row before its methods are called, which could be anything."""
    if type(part) not in types:
        raise TypeError(f"a stored row has a {type(part).__name__} in place of {types[0].__name__}")
    return part


def ordinary(attributes: Any) -> dict[str, Any]:
    """Checks an instance's `__dict__`, in writing and in reading.

    Libraries look for their hooks there too: NumPy would take `__array_interface__` for a pointer.
    """
    checked: dict[str, Any] = exactly(attributes, dict)
    for name in checked:
        if isinstance(name, str) and name[:2] == name[-2:] == "__":
            raise TypeError(f"a row may not give an instance the special attribute {name}")
    return checked


def type_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
