"""What the fingerprint follows and what it ignores, with no probe rows to help it."""

import argparse
import collections
import dataclasses
import enum
import functools
import linecache
import logging
import os
import pickle
import re
import subprocess
import sys
import textwrap
import threading
import types
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset, random_split
from torchvision import transforms
from torchvision.transforms import v2

import ferrow
from ferrow._dataset.pipeline import Pipeline
from ferrow._inputs.walk import Walk


def fingerprint(dataset):
    walk = Walk(dataset)
    assert walk.uncheckable is None
    return walk.digests


class Holds:
    def __init__(self, *things):
        self.things = things


class Slotted:
    __slots__ = ("never_set", "value")

    def __init__(self, value):
        self.value = value


class Settings(dict):
    __getattr__ = dict.__getitem__


@dataclasses.dataclass(frozen=True)
class Sample:
    label: int


Pair = collections.namedtuple("Pair", "first second")
Mode = enum.IntEnum("Mode", "ONE TWO")


def scale(x, by):
    return x * by


def cyclic(n):
    things = [n]
    things.append(things)
    return things


def ring(n):
    nodes = [{"label": n} for _ in range(1000)]
    for node, following in zip(nodes, nodes[1:] + nodes[:1], strict=True):
        node.update(next=following, all=nodes)
    return nodes


def deep(n):
    return functools.reduce(lambda inner, _: [inner], range(5000), n)


def network(n):
    layer = torch.nn.Linear(2, 2)
    torch.nn.init.constant_(layer.weight, 1)
    torch.nn.init.constant_(layer.bias, n)
    return torch.nn.Sequential(layer)


def last_of(count, n):
    return [0] * count + [n]


def split(n):
    whole = TensorDataset(torch.arange(100))
    return random_split(whole, [90, 10], generator=torch.Generator().manual_seed(n))[0]


MAKERS = {
    "number": lambda n: n,
    "type of a number": lambda n: 1 if n == 1 else 1.0,
    "huge number": lambda n: 10**5000 + n,
    "bytes": lambda n: bytes(last_of(1000, n)),
    "path": lambda n: Path(f"nowhere/{n}"),
    "set": lambda n: {"a", n, (1, 2), frozenset({None})},
    "order of a dict": lambda n: dict.fromkeys("ab" if n == 1 else "ba"),
    "long dict": lambda n: dict(enumerate(last_of(1000, n))),
    "defaultdict": lambda n: collections.defaultdict(list, a=[n]),
    "dict with attributes": lambda n: Settings(size=n),
    "deque": lambda n: collections.deque([n]),
    "one label of many": lambda n: [(f"{i}.jpg", it) for i, it in enumerate(last_of(1000, n))],
    "one record of many": lambda n: [{"boxes": [it] * it} for it in last_of(1000, n)],
    "one object of many": lambda n: [Sample(it) for it in last_of(1000, n)],
    "slots": Slotted,
    "named tuple": lambda n: Pair(0, n),
    "enum": Mode,
    "pattern": lambda n: re.compile(f"a{n}"),
    "cycle": cyclic,
    "ring of records": ring,
    "deep nesting": deep,
    "closure": lambda n: lambda x: x * n,
    "default": lambda n: lambda x, by=n: x * by,
    "constant": lambda n: (lambda x: x + 1) if n == 1 else (lambda x: x + 2),
    "operator": lambda n: (lambda x: x + 1) if n == 1 else (lambda x: x - 1),
    "partial": lambda n: functools.partial(scale, by=n),
    "bound method": lambda n: {"a": n}.get,
    "method of an array": lambda n: np.array([0, n]).take,
    "memoised function": lambda n: functools.lru_cache(lambda x: x * n),
    "decorated function": lambda n: torch.no_grad()(lambda x: x * n),
    "library function": lambda n: torch.sin if n == 1 else torch.cos,
    "ufunc": lambda n: np.sin if n == 1 else np.cos,
    "method of a library class": lambda n: torch.Tensor.float if n == 1 else torch.Tensor.half,
    "method of a built-in class": lambda n: str.lower if n == 1 else str.upper,
    "large array": lambda n: np.append(np.zeros(3 << 20), n),
    "strided array": lambda n: np.array([[0, 0], [n, 0]]).T[::2],
    "record array": lambda n: np.array([(1, n)], "i4,f8"),
    "dates": lambda n: np.array([n], "datetime64[D]"),
    "array of objects": lambda n: np.array([None, [n]], object),
    "mask": lambda n: np.ma.array([1, 2], mask=[False, n == 1]),
    "NumPy number": np.float32,
    "bfloat16": lambda n: torch.tensor(n, dtype=torch.bfloat16),
    "expanded tensor": lambda n: torch.tensor([n]).expand(3, 1),
    "sparse tensor": lambda n: (torch.eye(3) * n).to_sparse(),
    "dtype": lambda n: torch.float16 if n == 1 else torch.float32,
    "weights": network,
    "image": lambda n: Image.new("L", (2, 2), n),
    "frame": lambda n: pd.DataFrame({"name": ["a", "b"], "label": [0, n]}),
    "index of a frame": lambda n: pd.DataFrame({"label": [0, 0]}, index=[0, n]),
    "index of a series": lambda n: pd.Series([0, 0], index=[0, n]),
    "categories": lambda n: pd.Series(pd.Categorical(["a"], ["a", "b"][:: 1 if n == 1 else -1])),
    "TensorDataset": lambda n: TensorDataset(torch.zeros(3), torch.tensor([0, n, 0])),
    "Subset": lambda n: Subset(range(9), [0, n]),
    "random_split": split,
    "ConcatDataset": lambda n: ConcatDataset([[0], Subset(range(9), [n])]),
    "Compose": lambda n: transforms.Compose([transforms.Resize(n), transforms.ToTensor()]),
    "Compose of v2": lambda n: v2.Compose([v2.Resize(8, interpolation=n + 1), v2.ToImage()]),
    "Lambda": lambda n: transforms.Lambda(lambda x: x * n),
    "settings of a library": lambda n: transforms.Lambda(
        Subset(argparse.Namespace(a=n), []).__len__
    ),
    "Hugging Face": lambda n: datasets.Dataset.from_dict({"label": [0, n]}),
    "its selection": lambda n: datasets.Dataset.from_dict({"a": [0, 1, 2]}).select([0, n]),
    "its transform": lambda n: datasets.Dataset.from_dict({"a": [0]}).with_transform(lambda _: n),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_it_follows_values_and_not_addresses(make):
    first, again, other = Holds(make(1)), Holds(make(1)), Holds(make(2))
    assert fingerprint(first) == fingerprint(again) != fingerprint(other)


def run_cells(*cells):
    """The `dataset` of a notebook, in which each cell has a file name of its own."""
    notebook = types.ModuleType("notebook")
    for cell in cells:
        name = f"<cell-{os.urandom(4).hex()}>"
        cell = textwrap.dedent(cell)
        linecache.cache[name] = (len(cell), None, cell.splitlines(True), name)
        exec(compile(cell, name, "exec"), vars(notebook))
    return fingerprint(notebook.dataset)


CELL = """
    class Rows:
        def __init__(self, args):
            self.args = args
        def __getitem__(self, index):
            return [helper(index) * self.args.size for _ in range(2)]
    def helper(index):
        return index + OFFSET
    dataset = Rows(args)
"""
ARGUMENTS = "import argparse; OFFSET = 1; args = argparse.Namespace(size=2, learning_rate=0.1)"


def test_a_notebook_cell_may_move_and_run_again():
    first = run_cells(ARGUMENTS, CELL)
    assert run_cells(ARGUMENTS, CELL, "size = loss = 0.3", "\n\n    # A note" + CELL) == first


@pytest.mark.parametrize("edit", ["OFFSET = 2", "args.size = 3", "def helper(index): return index"])
def test_a_later_cell_changes_what_the_code_uses(edit):
    assert run_cells(ARGUMENTS, CELL, edit) != run_cells(ARGUMENTS, CELL)


def test_an_argument_counts_only_if_the_code_can_read_it():
    sweep = "args.learning_rate = 0.2"
    assert run_cells(ARGUMENTS, CELL, sweep) == run_cells(ARGUMENTS, CELL)
    reflective = CELL.replace("self.args.size", "sum(vars(self.args).values())")
    assert run_cells(ARGUMENTS, reflective, sweep) != run_cells(ARGUMENTS, reflective)


@pytest.mark.parametrize(
    "cell",
    [
        "import knobs\ndef dataset(x): return x * knobs.SIZE",
        "from knobs import resize\ndef dataset(x): return resize(x)",
        "def dataset(x):\n  from knobs import SIZE\n  return x * SIZE",
        "import knobs\ndef dataset(x): return getattr(knobs, 'size'.upper())",
        "import knobs\ndataset = (x * knobs.SIZE for x in range(9))",
        "def rows():\n  from knobs import SIZE\n  yield SIZE\ndataset = rows()",
    ],
)
def test_a_constant_in_an_imported_module_counts(cell, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def with_size(size):
        (tmp_path / "knobs.py").write_text(f"SIZE = {size}\ndef resize(x): return x * SIZE")
        try:
            return run_cells("__import__('knobs')", cell)
        finally:
            del sys.modules["knobs"]

    assert with_size(1) == with_size(1) != with_size(2)


def test_a_module_of_the_users_may_be_called_datasets(monkeypatch):
    own = types.ModuleType("datasets")
    own.Dataset = torch.utils.data.Dataset
    monkeypatch.setitem(sys.modules, "datasets", own)
    assert fingerprint(Subset(range(9), [1])) != fingerprint(Subset(range(9), [2]))


def test_a_generator_is_read_again_when_a_global_changes():
    script = {}
    exec("def rows(): yield from range(COUNT)", script)
    for count in (20, 21):
        script["COUNT"] = count
        assert list(ferrow.cached(script["rows"]())) == list(range(count))


def test_a_generator_may_count_its_rows_in_a_global():
    script = {"done": 0}
    exec("def rows():\n global done\n for row in range(20):\n  done += 1\n  yield row", script)
    for _ in range(2):
        assert list(ferrow.cached(script["rows"]())) == list(range(20))
    assert script["done"] == 20


def test_a_generator_that_draws_from_a_global_is_refused():
    script = {"source": np.random.default_rng(0)}
    exec("def rows(): yield from source.permutation(20)", script)
    with pytest.raises(ValueError, match="it draws from"):
        ferrow.cached(script["rows"]())


def test_the_globals_of_a_librarys_generator_make_no_difference():
    def with_memo(memo):
        library = {"__file__": "/site-packages/library.py", "memo": memo}
        exec("def rows(): yield memo", library)
        return fingerprint(library["rows"]())

    assert with_memo(1) == with_memo(2)


def test_an_empty_dict_is_watched_through_its_method():
    labels = {}
    pipeline = Pipeline(Holds(labels.get), ())
    labels["cat"] = 1
    assert pipeline.has_changed(thorough=True)


def test_locks_loggers_generators_and_pickling_make_no_difference():
    def make():
        return Holds(
            threading.Lock(), logging.getLogger(os.urandom(4).hex()), np.random.default_rng()
        )

    before = fingerprint(make())
    pickle.dumps(Holds())
    assert fingerprint(make()) == before


def test_the_hash_seed_makes_no_difference():
    script = """
import pathlib
from ferrow._inputs.walk import Walk
WORDS = {"ant", "bee", "cat", "dog", "eel", "fox"}
MIXED = {("a", 1), ("b", 2), pathlib.Path("c"), None, frozenset(WORDS)}
print(Walk(lambda word: word in WORDS or word in MIXED or word in {"x", "y", "z"}).digests)
"""
    line = [sys.executable, "-c", script]
    runs = (subprocess.check_output(line, env=os.environ | {"PYTHONHASHSEED": it}) for it in "123")
    assert len(set(runs)) == 1


def test_two_windows_on_one_mapped_file_differ(tmp_path):
    np.save(tmp_path / "rows.npy", np.zeros(10))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    assert fingerprint(Holds(rows[:5])) != fingerprint(Holds(rows[5:]))
