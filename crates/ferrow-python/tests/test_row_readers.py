"""Which rows another process may read, and what a forged row cannot make it do."""

import dataclasses
import multiprocessing
import os
import pickle
import subprocess
import sys
import textwrap
import types

import numpy as np
import pytest
import torch
import torchvision.tv_tensors  # noqa: F401 (a row that holds one of its tensors would import it)

import ferrow
from ferrow._native import row_digest
from ferrow._rows import UnknownClass, adopt, objects, produced

CALLS = []


class Watched:
    """Records each of its methods that a reader might run."""

    def __new__(cls, *arguments):
        CALLS.append("__new__")
        return super().__new__(cls)

    def __setstate__(self, state):
        CALLS.append("__setstate__")

    def __setattr__(self, name, value):
        CALLS.append("__setattr__")


class NeverStored(Watched):
    pass


def run(source, **environment):
    line = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.check_output(line, text=True, env=os.environ | environment, timeout=120)


def in_a_fork(work):
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(work()))
    child.start()
    child.join()
    assert child.exitcode == 0
    return ours.recv()


def test_a_reader_knows_the_standard_library_and_learns_the_rest_by_putting():
    classes = """
        import dataclasses, datetime, ferrow
        @dataclasses.dataclass
        class Sample:
            label: int
        cache = ferrow.Cache("rows")
    """
    run(classes + "    cache.put_batch(range(3), [{datetime.date.min}, Sample(1), Sample(2)])")
    reader = """
        print(cache.get(0))
        try:
            cache.get(1)
        except ferrow.UnsupportedRow as error:
            print(error)
        cache.put(1, Sample(1))
        print(cache.get(2))
    """
    dates, error, sample = run(classes + reader).splitlines()
    assert (dates, sample) == ("{datetime.date(1, 1, 1)}", "Sample(label=2)")
    assert "__main__.Sample, which this process has not stored; compute" in error


def test_a_parent_adopts_what_its_fork_produced():
    def local_class():
        return dataclasses.make_dataclass("Local", ["label"])

    class Nested:
        pass

    _twin, local, cache = local_class(), local_class(), ferrow.Cache("rows")

    def probe():
        cache.put(0, (local(1), Nested))
        row_digest(type("OnlyInTheFork", (), {})())
        return produced()

    description = in_a_fork(probe)
    with pytest.raises(UnknownClass, match="Local"):
        cache.get(0)
    for _ in range(2):
        adopt(description)
        assert cache.get(0) == (local(1), Nested)


def test_a_spawned_process_adopts_the_classes_of_the_main_module(tmp_path):
    script = """
        import dataclasses, multiprocessing, ferrow
        from ferrow._rows import adopt, produced
        @dataclasses.dataclass
        class Sample:
            label: int
        def work(cache, description):
            adopt(description)
            cache.put(1, Sample(cache.get(0).label + 1))
        if __name__ == "__main__":
            cache = ferrow.Cache("rows")
            cache.put(0, Sample(1))
            spawn = multiprocessing.get_context("spawn")
            child = spawn.Process(target=work, args=(cache, produced()))
            child.start()
            child.join()
            assert cache.get(1) == Sample(2)
    """
    (tmp_path / "main.py").write_text(textwrap.dedent(script))
    subprocess.run([sys.executable, tmp_path / "main.py"], check=True, timeout=120)


def test_neither_reading_nor_adopting_imports_a_module(tmp_path, monkeypatch):
    (tmp_path / "unimported.py").write_text("class Sample: pass")
    monkeypatch.syspath_prepend(tmp_path)
    cache = ferrow.Cache("rows")

    def write():
        cache.put(0, __import__("unimported").Sample())
        return produced()

    adopt(in_a_fork(write))
    with pytest.raises(UnknownClass, match=r"unimported\.Sample"):
        cache.get(0)
    assert "unimported" not in sys.modules


def test_a_class_whose_fields_have_changed_does_not_take_the_old_rows():
    cache = ferrow.Cache("rows")
    in_a_fork(lambda: cache.put(0, dataclasses.make_dataclass("Revised", ["a"])(1)))
    row_digest(dataclasses.make_dataclass("Revised", ["a", "b"])(1, 2))
    with pytest.raises(UnknownClass, match="had other fields"):
        cache.get(0)


def test_sets_are_stored_alike_under_every_hash_seed():
    source = """
        from ferrow._native import row_digest
        words = set("abcdefgh")
        print(row_digest([words, {(it, 1) for it in words}, {frozenset(words), None, 1, "a"}]))
    """
    assert len({run(source, PYTHONHASHSEED=seed) for seed in "123"}) == 1


def test_reading_runs_no_method_of_the_class():
    cache, row = ferrow.Cache("rows"), Watched()
    vars(row)["state"] = pickle.dumps(print)
    cache.put(0, row)
    CALLS.clear()
    assert vars(cache.get(0)) == vars(row)
    assert CALLS == []


def test_a_forged_row_makes_its_reader_neither_import_nor_call(monkeypatch):
    class Forged:
        def __init__(self, *parts):
            self.parts = parts

    def instance(name, contents=None, **attributes):
        return Forged("object", (name, contents), attributes)

    honest = objects.object_parts
    monkeypatch.setattr(
        objects, "object_parts", lambda it: it.parts if type(it) is Forged else honest(it)
    )
    trap = types.SimpleNamespace(keys=Watched, view=Watched, as_subclass=Watched)
    far_index = (torch.tensor([[99]]), torch.ones(1))
    rows = [
        instance("os:system", "true"),
        instance("subprocess:Popen", ["true"]),
        instance("builtins:eval", "1"),
        instance("this:Zen"),
        instance(f"{__name__}:NeverStored"),
        instance("dict", trap),
        instance("defaultdict", (None, trap)),
        instance("ndarray", trap),
        instance("SimpleNamespace", __array_interface__={"data": (8, False), "typestr": "|O"}),
        Forged("objects", (np.dtype("f8"), (1,)), [trap]),
        instance("ZoneInfo", "../this"),
        Forged("class", None, "builtins:type"),
        Forged("class", None, f"{__name__}:NeverStored"),
        Forged("OrderedDict", None, trap),
        Forged("records", ("<i4", False), trap),
        Forged("records", ("|O", False), np.zeros(1, "V8")),
        Forged("tensor bits", "onnx", torch.ones(1)),
        Forged("tensor bits", "int32", trap),
        Forged("torch.dtype", None, "_dynamo"),
        Forged("tv_tensor", ("wrap", {}), torch.ones(1)),
        Forged("tv_tensor", ("Mask", {}), trap),
        Forged("sparse", ("sparse_coo", (2,), False), far_index),
        Forged("enclosing", None, 0),
        instance("tuple", [Forged("enclosing", None, 0)]),
        Forged("pickle", None, pickle.dumps(print)),
    ]
    cache = ferrow.Cache("rows")
    cache.put_batch(range(len(rows)), rows)
    modules = set(sys.modules)
    CALLS.clear()
    for id in range(len(rows)):
        for read in [cache.get, lambda id: cache.get_batch([id])]:
            with pytest.raises((TypeError, RuntimeError, ferrow.CacheError)):
                read(id)
    assert (CALLS, set(sys.modules) - modules) == ([], set())
