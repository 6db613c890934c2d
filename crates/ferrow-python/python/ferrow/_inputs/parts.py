"""What an object of a library is made of, where its attributes would tell too much or too little.

No library is imported here: if an object of it exists, it has been.
"""

import copyreg
import ctypes
import functools
import gc
import mmap
import os
import random
import sys
import weakref
from collections.abc import MappingView
from contextlib import suppress
from types import BuiltinMethodType, GeneratorType, MethodType
from typing import Any

import numpy as np

#: Their objects steer or report a run. They hold process ids and clocks, and no row's data but
#: what comes through a socket or a pipe, which is observed.
_MACHINERY = frozenset(
    {"_multiprocessing", "_thread", "concurrent", "multiprocessing", "threading"}
    | {"_abc", "_weakrefset", "asyncio", "typing"}
    | {"logging", "loguru", "tqdm", "wandb"}
)
#: What others fill while rows are computed, by the module of its class.
_CHANNELS = {
    "_queue": "a queue",
    "queue": "a queue",
    "ferrow": "a ferrow.Cache",
    "multiprocessing.shared_memory": "shared memory",
}


def is_a(value: object, module: str, name: str) -> bool:
    """`isinstance`, for a class that may never have been imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(value), kind)


def is_generator(value: object) -> bool:
    """Whether `value` is a source of random numbers, with a state that shows its use."""
    kinds = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator
    if issubclass(type(value), kinds):
        return type(value) is not random.SystemRandom
    return is_a(value, "torch", "Generator")


def is_machinery(value: object) -> bool:
    # Reads of the environment are observed.
    if any(value is it for it in (sys.stdout, sys.stderr, os.environ, os.environb)):
        return True
    is_data = is_a(value, "threading", "local") or shared_contents(value) is not None
    is_steering = str(type(value).__module__).partition(".")[0] in _MACHINERY
    return is_steering and not is_data and not channel(value) and not is_memory(value)


def channel(value: object) -> str | None:
    return _CHANNELS.get(str(type(value).__module__))


def shared_contents(value: Any) -> Any:
    """What a `multiprocessing.Value` or `Array` guards. So an epoch reaches persistent workers."""
    is_guard = is_a(value, "multiprocessing.sharedctypes", "SynchronizedBase")
    return value.get_obj() if is_guard else None


def is_memory(value: object) -> bool:
    return issubclass(type(value), mmap.mmap | memoryview | ctypes.Array | ctypes._SimpleCData)


def pandas_storage(value: object) -> list[str]:
    """The attribute that leads on from a frame to its arrays. No public one is quick to read."""
    names = "_mgr", "blocks", "_pa_array", "_ndarray", "_data", "values"
    for name in names:
        with suppress(AttributeError):
            if object.__getattribute__(value, name) is object.__getattribute__(value, name):
                return [name]
    return []


def callable_parts(value: Any) -> list[Any] | None:
    """What a wrapper of a function calls."""
    kind = type(value)
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is BuiltinMethodType:
        owner = value.__self__
        return [value.__qualname__, value.__module__ if owner is None else owner]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind is property:
        return [value.fget, value.fset]
    if kind is functools.cached_property:
        return [value.func]
    if kind in (functools.partial, functools.partialmethod):
        return [value.func, value.args, value.keywords]
    if kind is functools._lru_cache_wrapper:
        return [value.__wrapped__]
    if kind is weakref.ref:
        return [value()]
    return None


def memo_contents(function: Any) -> list[Any]:
    """What an `lru_cache` remembers, which a row gets without reading what it was made from."""
    own = [type(function), vars(function), function.__wrapped__]
    held = [it for it in gc.get_referents(function) if not any(it is part for part in own)]
    # A bounded one shows each key and result, and then the dict of its links.
    held = held if function.cache_info().maxsize is None else _without_links(held)
    return [it for it in held if type(it) not in (object, type)]


def _without_links(held: list[Any]) -> list[Any]:
    def is_link(value: object) -> bool:
        return type(value).__name__ == "_lru_list_elem"

    return [it for it in held if not (type(it) is dict and any(map(is_link, it.values())))]


def data_parts(value: Any) -> list[Any] | None:
    """The contents of a table or a sequence that keeps them in a form of its own."""
    # Many projects have a `datasets` of their own, in which `Dataset` is torch's.
    if is_a(value, "datasets.arrow_dataset", "Dataset"):
        # Its own fingerprint does not follow a transform into other modules.
        return [
            value._fingerprint,
            value.format["type"],
            value._format_kwargs,
            value._format_columns,
            value._output_all_columns,
        ]
    if is_a(value, "omegaconf", "Container"):
        return [sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=True)]
    if is_a(value, "pandas", "DataFrame"):
        return [value.index, value.columns, *(_column_parts(it) for _, it in value.items())]
    if is_a(value, "pandas", "Series"):
        return [value.index, *_column_parts(value)]
    if is_a(value, "pandas", "Index"):
        return _column_parts(value)
    if is_a(value, "polars", "DataFrame"):
        return [str(value.schema), *(column.to_list() for column in value)]
    if is_a(value, "contextvars", "ContextVar"):
        return [value.get(None)]
    if isinstance(value, MappingView):
        return [list(value)]  # type: ignore[call-overload]
    if is_a(value, "torch", "Tensor") and str(value.layout) != "torch.strided":
        sparse = value.to_sparse_coo().coalesce()
        return [tuple(value.shape), sparse.indices(), sparse.values()]
    if type(value) is GeneratorType and (frame := value.gi_frame):
        return [frame.f_code, frame.f_lasti, dict(frame.f_locals)]
    return None


def _column_parts(column: Any) -> list[Any]:
    """Without the index, which all the columns of a frame share."""
    categories = getattr(column.dtype, "categories", None)
    return [str(column.dtype), column.name, categories, column.to_numpy()]


def data_files(value: Any) -> list[str]:
    """The files that a table has mapped."""
    is_table = is_a(value, "datasets.arrow_dataset", "Dataset")
    return [file["filename"] for file in value.cache_files] if is_table else []


def pickled_parts(value: Any) -> list[Any] | None:
    """What `pickle` would save, which leaves out a library's memos. A handle has nothing."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        recipe: Any = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(recipe, str):
            return [recipe]
        return [*recipe[:3], *(list(items or ()) for items in recipe[3:5])]
    except Exception:
        return None
