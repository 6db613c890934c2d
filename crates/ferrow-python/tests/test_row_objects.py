"""Objects of the standard library's classes, and of the user's, in rows."""

import array
import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import functools
import pathlib
import re
import tempfile
import threading
import time
import types
import uuid
import weakref
import zoneinfo

import numpy as np
import pytest

import ferrow
from ferrow._native import row_digest

Colour = enum.Enum("Colour", {"RED": object(), "BLUE": (0, 0, 1)})
Level = enum.IntEnum("Level", ["LOW"])
Mode = enum.Enum("Mode", {"FAST": "fast"}, type=str)
Access = enum.Flag("Access", ["READ", "WRITE"])


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    corner: tuple
    label: object = None


@dataclasses.dataclass
class Sample:
    boxes: object


class Node:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted(Node):
    __slots__ = ("__hidden", "unset")

    def __init__(self):
        self.__hidden, self.shown = 1, 2


class Singleton:
    def __reduce__(self):
        return "SINGLETON"


class Uncopyable:
    def __getstate__(self):
        raise RuntimeError("it belongs to this process")


def round_trip(row):
    cache = ferrow.Cache("rows")
    id = len(cache)
    cache.put(id, row)
    found = cache.get(id)
    assert type(found) is type(row) and row_digest(found) == row_digest(row)
    return found


def test_the_standard_librarys_values_come_back_equal():
    zone = dt.timezone(dt.timedelta(hours=2), "east")
    values = [range(1, 10**30, 3), slice(None, 2), ..., array.array("h", [1, -2]), {1}, set()]
    values += [frozenset("a"), collections.deque([1, "a"], 5), collections.Counter("abb")]
    values += [collections.defaultdict(list, a=[1]), collections.defaultdict(Sample)]
    values += [collections.UserDict(a=1), collections.ChainMap({1: 2}), types.SimpleNamespace(a=1)]
    values += [dt.date(2020, 2, 29), dt.time(1, 2, 3, 4, zone), dt.timedelta(-1, 2, 3), zone]
    values += [dt.datetime(2020, 1, 2, 3, fold=1), dt.datetime.now(dt.timezone.utc)]
    values += [decimal.Decimal("-1.50"), fractions.Fraction(1, 3), uuid.uuid4()]
    values += [pathlib.Path("/a/b.png"), pathlib.PurePosixPath(), pathlib.PureWindowsPath("c:/a")]
    values += [zoneinfo.ZoneInfo(key) for key in zoneinfo.available_timezones() & {"Asia/Tokyo"}]
    for value in values:
        found = round_trip(value)
        assert (found, repr(found)) == (value, repr(value))


def test_an_enums_members_come_back_as_themselves():
    for member in [*Colour, Level.LOW, Mode.FAST, Access.READ | Access.WRITE, Access(0), re.I]:
        assert round_trip(member) is member


def test_dataclasses_and_plain_classes_keep_their_state():
    row = Sample({Box((1, 2), Level.LOW): [Box(())]})
    assert round_trip(row) == row
    found = round_trip(Slotted())
    assert (found._Slotted__hidden, vars(found), hasattr(found, "unset")) == (1, {"shown": 2}, 0)


@pytest.mark.parametrize(
    ("base", "arguments"),
    [
        *[(type(it), [it]) for it in [{1: 2}, [1], (1,), "a", 7, 0.5, 2j, b"a", bytearray(b"a")]],
        (set, ["ab"]),
        (collections.OrderedDict, [{"b": 1, "a": 2}]),
        (collections.namedtuple("Pair", ["x", "y"]), [1, 2]),
        (dt.date, [2020, 1, 2]),
        (pathlib.PurePosixPath, ["a/b"]),
    ],
)
def test_a_subclass_keeps_its_contents_and_its_attributes(base, arguments):
    row = type("Noted", (base,), {})(*arguments)
    row.note = "kept"
    found = round_trip(row)
    assert (found, found.note) == (row, "kept")


def test_a_dict_that_is_its_own_attributes_still_is():
    row = type("Attributes", (dict,), {})(a=1)
    row.__dict__ = row
    found = round_trip(row)
    found.b = 2
    assert found == {"a": 1, "b": 2}


def test_subclasses_of_arrays_keep_their_state():
    masked = round_trip(np.ma.array([1, 2, 3], mask=[0, 1, 0], fill_value=9))
    assert masked.filled().tolist() == [1, 9, 3]
    assert round_trip(np.rec.array([(1, 2.0)], names="x,y"))[0].y == 2


def test_an_attribute_may_refer_back_to_an_object_that_holds_it():
    parent = Node()
    parent.children = [Node(parent=parent), Node(parent=weakref.ref(parent))]
    for found in round_trip([parent, parent]):
        assert found.children[0].parent is found is found.children[1].parent()


def test_a_view_copies_objects_and_a_batch_lists_them():
    cache, row = ferrow.Cache("rows"), (Sample(b"ab"), np.ones(2))
    cache.put_batch([0, 1], [row, row])
    sample, ones = cache.view(0)
    assert type(sample.boxes) is bytes and not ones.flags.writeable
    assert cache.get_batch([0, 1])[0] == [Sample(b"ab")] * 2


def test_what_would_not_come_back_is_refused_with_its_field():
    elsewhere, cache = Node(), ferrow.Cache("rows")
    in_set, in_key, in_items, twice = Node(), Node(), type("Items", (list,), {})(), Node()
    in_set.all, in_key.all = {in_set}, {in_key: 1}
    in_items.append(Node(parent=in_items))
    twice.first = twice.last = Node(parent=twice)
    with open(__file__) as file, tempfile.SpooledTemporaryFile() as temporary:
        for value, cause in [
            (file, "TextIOWrapper"),
            (temporary, "SpooledTemporaryFile|BytesIO"),
            (lambda: 0, "function"),
            (functools.partial(print), "partial"),
            (iter([]), "list_iterator"),
            (threading.Lock(), "lock"),
            (ValueError("a"), "ValueError"),
            (time.gmtime(0), "struct_time"),
            (type("Real", (np.float64,), {})(1), "Real"),
            (type("Owner", (), {"__del__": lambda _: None})(), "__del__"),
            (collections.defaultdict(lambda: 0), "default_factory"),
            ({print}, "at a member"),
            (Node(__array_interface__={}), "special attribute"),
            (Singleton(), "would not be equal"),
            (Uncopyable(), "belongs to this process"),
            (weakref.ref(elsewhere), "weak reference"),
            ([type("Twin", (), {})(), type("Twin", (), {})()], "two classes"),
            (in_set, "contains itself"),
            (in_key, "contains itself"),
            (in_items, "contains itself"),
            (twice, "two ways"),
        ]:
            with pytest.raises(ferrow.UnsupportedRow, match=rf"row\[0\]\.boxes.*({cause})"):
                cache.put(0, [Sample(value)])
    assert len(cache) == 0
