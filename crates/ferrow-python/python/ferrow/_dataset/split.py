"""Takes the random steps off a data set's `Compose`, so that the steps before them can be cached.

The user's objects are not changed. In a shallow copy of the data set each `Compose` runs only its
first steps, and gives a `_Deferred` in place of their result. A data set that merely puts that into
its row can be split. One that looks at it raises an error, and cannot.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from types import FrameType, FunctionType
from typing import Any, NoReturn

from ferrow._inputs.parts import is_a
from ferrow._inputs.values import attributes, is_native, slots
from ferrow._inputs.watch import FEW, Holder

_COMPOSES = ("torchvision.transforms", "torchvision.transforms.v2", "monai.transforms")
_serials = itertools.count()

#: For each call of a `Compose`: its number, whether it had several arguments, and the places of
#: its results in the row.
Calls = list[tuple[int, bool, list[tuple[Any, ...]]]]


def kind_of(step: object) -> int:
    """Steps of one kind are all random or none is. A fork agrees with its parent on this number."""
    return id(step.__code__ if type(step) is FunctionType else type(step))


class _Deferred:
    def __init__(self, value: object, call: tuple[int, int, bool], position: int) -> None:
        self.get: Callable[[], Any] = lambda: (value, call, position)

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("the data set looks at the result of its transform")

    __bool__ = __eq__ = __str__ = __reduce_ex__ = _refuse


class _Deferring:
    def __init__(self, head: Any, number: int) -> None:
        self.head, self._number = head, number

    def __call__(self, *inputs: Any) -> Any:
        has_several = len(inputs) > 1
        results = (
            self.head(*inputs) if self.head.transforms else inputs if has_several else inputs[0]
        )
        call = next(_serials), self._number, has_several
        if has_several:
            return tuple(_Deferred(it, call, position) for position, it in enumerate(results))
        return _Deferred(results, call, 0)


class Split:
    """`dataset`, with each `Compose` cut before its first step of one of the `random_kinds`."""

    def __init__(
        self, dataset: Any, random_kinds: Collection[int] = (), cuts: Collection[int] = ()
    ):
        #: Where each `Compose` is cut. It may be given instead of the kinds.
        self.cuts: list[int] = []
        #: What the copies were made from, where a change calls for new ones.
        self.originals: list[Holder] = []
        self.places: list[str] = []
        self._given_cuts, self._random_kinds = iter(cuts), random_kinds
        self._steps: dict[int, int] = {}
        #: The steps after each cut, the path of their `Compose`, and the number of the first.
        self.tails: list[tuple[Any, str, int]] = []
        self._copies: dict[int, Any] = {}
        self.head = self._rebuild(dataset, "dataset")

    def step_running_in(self, frame: FrameType) -> int | None:
        """The kind of the step whose own code `frame` runs."""
        code = frame.f_code
        if code.co_name in ("__call__", "forward") and code.co_argcount:
            return self._steps.get(id(frame.f_locals.get(code.co_varnames[0])))
        return self._steps.get(id(code))

    def _rebuild(self, value: Any, path: str) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = value
            if any(
                is_a(value, it, "Compose") and type(value).__name__ == "Compose" for it in _COMPOSES
            ):
                self._copies[id(value)] = self._cut(value, path)
            elif type(value) is list and len(value) <= FEW and all(map(_leads_on, value)):
                items = [self._rebuild(it, f"{path}[{at}]") for at, it in enumerate(value)]
                if any(new is not old for new, old in zip(items, value, strict=True)):
                    self._copies[id(value)] = items
                    self.originals.append(Holder(path, value))
            elif _leads_on(value):
                held = attributes(value)
                rebuilt = {name: self._rebuild(it, f"{path}.{name}") for name, it in held.items()}
                if any(rebuilt[name] is not it for name, it in held.items()):
                    self._copies[id(value)] = _with(value, **rebuilt)
                    self.originals.append(Holder(path, held))
        return self._copies[id(value)]

    def _cut(self, compose: Any, path: str) -> Any:
        steps = compose.transforms
        for step in steps:
            self._steps[kind_of(step) if type(step) is FunctionType else id(step)] = kind_of(step)
        random = (at for at, step in enumerate(steps) if kind_of(step) in self._random_kinds)
        cut = next(self._given_cuts, next(random, len(steps)))
        self.cuts.append(cut)
        if cut >= len(steps):
            return compose
        name = getattr(steps[cut], "__name__", type(steps[cut]).__name__)
        self.places.append(f"{name} (step {cut + 1} of {path})")
        self.originals.append(Holder(path, vars(compose)))
        self.originals += [Holder(f"{path}.transforms", steps)] if type(steps) is list else []
        self.tails.append((_with(compose, transforms=steps[cut:]), path, cut + 1))
        return _Deferring(_with(compose, transforms=steps[:cut]), len(self.tails) - 1)

    def finish(self, stored: tuple[Any, Calls]) -> Any:
        """The data set's own row, from what `unfinished` gave."""
        row, calls = stored
        for number, has_several, places in calls:
            results = self.tails[number][0](*(value_at(row, place) for place in places))
            for place, result in zip(places, results if has_several else [results], strict=True):
                row = with_value(row, place, result)
        return row


def unfinished(row: Any) -> tuple[Any, Calls]:
    """A row of a `Split`'s head as plain data, with what remains to be done to it."""
    calls = defaultdict[tuple[int, int, bool], dict[int, tuple[Any, ...]]](dict)
    for place, deferred in list(_deferred_in(row, ())):
        value, call, position = deferred.get()
        if calls[call].setdefault(position, place) != place:
            deferred._refuse()
        row = with_value(row, place, value)
    return row, [
        (number, has_several, [places[position] for position in range(len(places))])
        for (_, number, has_several), places in sorted(calls.items())
    ]


def _deferred_in(value: Any, place: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], _Deferred]]:
    if type(value) is _Deferred:
        yield place, value
    elif isinstance(value, dict | list | tuple) and len(value) <= FEW:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _deferred_in(item, (*place, key))


def value_at(row: Any, place: tuple[Any, ...]) -> Any:
    return value_at(row[place[0]], place[1:]) if place else row


def with_value(row: Any, place: tuple[Any, ...], value: Any) -> Any:
    if not place:
        return value
    items = list(row) if isinstance(row, tuple) else row.copy()
    items[place[0]] = with_value(row[place[0]], place[1:], value)
    return getattr(row, "_make", tuple)(items) if isinstance(row, tuple) else items


def _leads_on(value: object) -> bool:
    """Whether it is a data set, or torchvision's pair of transforms, of which a copy is safe."""
    kind = type(value)
    if is_a(value, "torchvision.datasets.vision", "StandardTransform"):
        return True
    if not hasattr(kind, "__getitem__") or is_a(value, "ferrow", "CachedDataset"):
        return False
    return not (hasattr(kind, "__del__") or is_native(kind) or slots(kind))


def _with(original: Any, /, **replaced: Any) -> Any:
    copy = object.__new__(type(original))
    attributes(copy).update(attributes(original), **replaced)
    return copy
