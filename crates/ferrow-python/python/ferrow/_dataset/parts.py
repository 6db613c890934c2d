"""What an object of a library is made of, where its attributes would tell too much or too little.

No library is imported here: if an object of it exists, it has been.
"""

import copyreg
import functools
import random
import sys
from contextlib import suppress
from operator import attrgetter
from pathlib import PurePath
from types import BuiltinMethodType, GeneratorType, MethodType
from typing import Any

import numpy as np

#: Their objects steer or report a run. They hold process ids and clocks, so they are skipped, and
#: with them any data in a queue or in shared memory, such as a `multiprocessing.Array`.
_MACHINERY = frozenset(
    {"_multiprocessing", "_queue", "_thread", "concurrent", "multiprocessing", "queue", "threading"}
    | {"_abc", "_contextvars", "_weakrefset", "asyncio", "typing"}
    | {"logging", "loguru", "tqdm", "wandb"}
)
#: The same among a manager's objects, by the names under which it registers them.
_MANAGED_MACHINERY = frozenset(
    {"Barrier", "BoundedSemaphore", "Condition", "Event", "Lock", "RLock", "Semaphore"}
    | {"JoinableQueue", "Pool", "Queue"}
)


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
    module = str(type(value).__module__)
    if module.startswith("ferrow._dataset."):
        return module != "ferrow._dataset.wrapper"
    if value is sys.stdout or value is sys.stderr:
        return True
    return module.partition(".")[0] in _MACHINERY and not is_a(value, "threading", "local")


def is_shared_number(value: object) -> bool:
    """A `multiprocessing.Value`, which is how an epoch's number reaches persistent workers."""
    return is_a(value, "multiprocessing.sharedctypes", "Synchronized")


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
    return None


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
        ]
    if is_a(value, "pandas", "DataFrame"):
        return [value.index, value.columns, *(_column_parts(it) for _, it in value.items())]
    if is_a(value, "pandas", "Series"):
        return [value.index, *_column_parts(value)]
    if is_a(value, "pandas", "Index"):
        return _column_parts(value)
    if is_a(value, "polars", "DataFrame"):
        return [str(value.schema), *(column.to_list() for column in value)]
    if is_a(value, "multiprocessing.managers", "BaseProxy"):
        return _proxy_parts(value)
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


def _proxy_parts(proxy: Any) -> list[Any]:
    """A copy of the data that a manager keeps for `proxy`."""
    if proxy._token.typeid in _MANAGED_MACHINERY:
        return []
    held = proxy._getvalue()
    # By their module, these two would be taken for machinery.
    is_record = any(is_a(held, "multiprocessing.managers", it) for it in ("Namespace", "Value"))
    return [vars(held) if is_record else held]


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


def handle_parts(value: Any) -> list[Any]:
    """What an open file, archive or database says of where it is."""
    parts = []
    for attribute in ("name", "filename", "path", "file.filename"):
        with suppress(Exception):
            part = attrgetter(attribute)(value)
            # LMDB's is a method.
            parts.append(
                part() if attribute == "path" and type(part) is BuiltinMethodType else part
            )
    return [part for part in parts if isinstance(part, str | bytes | PurePath)]
