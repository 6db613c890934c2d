"""`ferrow.Loader`: its batches, its order, its errors and its end."""

import collections
import dataclasses
import gc
import json
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import command
from ramps import Calls, Ramps
from torch.utils.data import DataLoader, DistributedSampler, Subset, random_split
from torchvision import tv_tensors
from torchvision.transforms import v2

import ferrow

Pair = collections.namedtuple("Pair", "left right")


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


def numbers(count=40):
    cache = ferrow.Cache(f"numbers-{count}")
    cache.put_batch(range(count), np.arange(count))
    return cache


def order(loader):
    return [id for batch in loader for id in batch.tolist()]


def threads_and_children():
    names = [(task / "comm").read_text() for task in Path("/proc/self/task").iterdir()]
    return names.count("ferrow-loader\n"), len(multiprocessing.active_children())


def wait_until(is_so):
    deadline = time.monotonic() + 30
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.01)


NATIVE_ROWS = {
    "array": lambda i: np.full((2, 3), i, np.float32),
    "pair": lambda i: (torch.full((3,), i, dtype=torch.bfloat16), i),
    "scalars": lambda i: [i % 2 == 0, i / 3, np.int16(i), np.float32(i), torch.tensor(i)],
    "texts": lambda i: (f"é{i}" * i, b"x" * i, {"name": str(i), 3: [i, i + 1]}),
    "text": lambda i: str(i),
    "named": lambda i: Pair(collections.OrderedDict(a=i), Pair("b", np.zeros((0, 2)))),
    "tv": lambda i: (tv_tensors.Image(torch.full((1, 2, 2), i)), tv_tensors.Mask([[i]])),
}
OTHER_ROWS = {
    "a float among the ints": lambda i: (i if i != 13 else 0.5,),
    "other order of keys": lambda i: {"a": i, "b": -i} if i % 9 else {"b": -i, "a": i},
    "a shape for each batch": lambda i: torch.zeros(i // 8),
    "many fields": lambda i: list(range(i, i + 300)),
}


@pytest.mark.parametrize("kind", [*NATIVE_ROWS, *OTHER_ROWS])
def test_batches_are_those_of_a_dataloader_in_the_first_epoch_and_the_next(kind):
    rows = Calls((NATIVE_ROWS | OTHER_ROWS)[kind], 37)
    loader = ferrow.Loader(ferrow.cached(rows), 8, num_workers=2 * (len(kind) % 2))
    for _ in range(2):
        assert_same(list(loader), list(DataLoader(rows, 8)))
        assert (loader.stats()["python_batches"] == 0) == (kind in NATIVE_ROWS)
    assert len(loader) == loader.stats()["batches"] == 5


def test_each_missing_row_is_computed_once_and_in_a_worker(tmp_path):
    ramps = Ramps(tmp_path, 200)
    loader = ferrow.Loader(ferrow.cached(ramps), 16, shuffle=True, num_workers=2)
    ramps.log.take()
    for rows, labels in loader:
        assert torch.equal(rows[:, 0], labels.float())
        wait_until(lambda: threads_and_children() == (2, 2))
    assert ramps.log.take() == dict.fromkeys(range(200), 1)
    assert {threads_and_children()[1] for _ in loader} == {0} and not ramps.log.take()


@pytest.mark.filterwarnings("ignore::ferrow.CacheWarning")
@pytest.mark.parametrize("settings", [{}, {"FERROW_SPILL_DIR": "spill"}], ids=["full", "spilled"])
def test_rows_beyond_the_memory_budget_take_the_same_path(tmp_path, monkeypatch, settings):
    monkeypatch.setenv("FERROW_MEMORY", "8MiB")
    for name, folder in settings.items():
        monkeypatch.setenv(name, str(tmp_path / folder))
    ramps = Ramps(tmp_path, 100, width=50_000)
    train = ferrow.cached(ramps)
    loader = ferrow.Loader(train, 16, shuffle=True, num_workers=2)
    for _ in range(2):
        ramps.log.take()
        assert all(torch.equal(rows[:, -1], labels.float()) for rows, labels in loader)
        assert loader.stats()["python_batches"] == 0
    stats, again = train.cache.stats(), ramps.log.take()
    assert stats["rows_in_memory"] < 50 and len(again) == 100 - stats["rows"]
    assert stats["rows"] == 100 if settings else max(again.values()) <= 2


def test_rows_of_a_server_elsewhere_are_fetched(tmp_path, monkeypatch):
    monkeypatch.setenv("FERROW_SECRET", secret := ferrow._native.random_secret())
    address, _ = ferrow._native.share_server("tcp://127.0.0.1:0", secret)
    monkeypatch.setenv("FERROW_SERVER", address)
    ramps = Ramps(tmp_path, 100, width=5000)
    loader = ferrow.Loader(ferrow.cached(ramps), 16, num_workers=2)
    for _ in range(2):
        assert_same(list(loader), list(DataLoader(ramps, 16)))
        assert loader.stats()["python_batches"] == 0


@pytest.mark.filterwarnings("ignore::ferrow.CacheWarning")
def test_training_goes_on_when_the_cache_is_dropped_or_the_server_stops(tmp_path):
    for mishap in (lambda cache: cache.drop(), lambda _: command("cache", "stop")):
        train, labels = ferrow.cached(Ramps(tmp_path, 200, width=100_000)), []
        for step, (rows, batch) in enumerate(ferrow.Loader(train, 8, num_workers=1)):
            assert torch.equal(rows[:, -1], batch.float())
            labels += batch.tolist()
            if step == 2:
                mishap(train.cache)
        assert labels == list(range(200))


def test_a_change_of_the_data_set_shows_in_the_next_epoch(tmp_path):
    train = ferrow.cached(Ramps(tmp_path))
    loader = ferrow.Loader(train, 40, num_workers=0)
    assert next(iter(loader))[0][5, 0] == 5
    train.scale = 3
    assert next(iter(loader))[0][5, 0] == 15


def test_subsets_streams_and_selections_of_tables_are_read_natively(tmp_path):
    import datasets

    table = datasets.Dataset.from_dict({"x": list(range(30))})
    parts = random_split(ferrow.cached(Ramps(tmp_path)), [30, 10])
    stream = ferrow.cached(iter([(i, str(i)) for i in range(20)]), "stream", version=1)
    chosen = Subset(ferrow.cached(table).shuffle(0), [4, 2, 9])
    for rows in (Subset(parts[0], [7, -1, 3, 3]), parts[1], stream, chosen):
        loader = ferrow.Loader(rows, 3, num_workers=1)
        assert_same(list(loader), list(DataLoader(rows, 3)))
        assert loader.stats()["python_batches"] == 0


def test_a_batch_that_is_kept_is_never_overwritten_and_others_are_reused():
    cache = ferrow.Cache("wide")
    cache.put_batch(range(400), np.arange(400, dtype=np.int32).repeat(100_000).reshape(400, -1))
    loader, kept, places = ferrow.Loader(cache, 8, shuffle=True, num_workers=2), [], set()
    for step, batch in enumerate(loader):
        places.add(batch.data_ptr())
        if step % 10 == 0:
            part = (batch, batch[3:], batch.numpy()[:, 5:], memoryview(batch.numpy()))[
                step // 10 % 4
            ]
            kept.append((part, np.array(part.tolist() if step == 30 else np.asarray(part).copy())))
    list(loader)
    assert all(np.array_equal(part, copy) for part, copy in kept) and len(places) <= 12


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    cache = numbers()
    loader = ferrow.Loader(cache, 7, shuffle=True, seed=5)
    first, second = order(loader), order(loader)
    assert first != second and sorted(first) == sorted(second) == list(range(40))
    other = ferrow.Loader(cache, 3, shuffle=True, seed=5, num_workers=3)
    other.set_epoch(1)
    assert order(other) == second
    next(iter(other))
    assert other.state_dict()["epoch"] == 2 and order(other) != order(loader) != first
    assert order(ferrow.Loader(cache, 7, shuffle=True, seed=6)) != first

    def unseeded(seed):
        torch.manual_seed(seed)
        return order(pickle.loads(pickle.dumps(ferrow.Loader(cache, 7, shuffle=True))))

    assert unseeded(1) == unseeded(1) != unseeded(2)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("count", "ranks"), [(40, 3), (41, 2), (2, 5), (0, 2)])
def test_ranks_get_what_a_distributed_sampler_gives_them(count, ranks, drop_last):
    cache = numbers(count)
    for rank in range(ranks):
        sampler = DistributedSampler(range(count), ranks, rank, shuffle=False)
        theirs = DataLoader(range(count), 4, sampler=sampler, drop_last=drop_last)
        ours = ferrow.Loader(cache, 4, drop_last=drop_last, rank=rank, world_size=ranks)
        assert_same(list(ours), list(theirs))
        assert len(ours) == len(theirs)


def test_a_run_resumes_with_any_ranks_and_batch_size_and_repeats_only_the_padding():
    cache, draw = numbers(101), random.Random(0)
    for seed in range(30):
        whole = order(ferrow.Loader(cache, 101, shuffle=True, seed=seed))
        seen, state = [], ferrow.Loader(cache, 1, shuffle=True, seed=seed).state_dict()
        while state["position"] < 101:
            ranks, size = draw.randint(1, 4), draw.randint(1, 9)
            loaders = [
                ferrow.Loader(cache, size, True, rank=it, world_size=ranks) for it in range(ranks)
            ]
            for loader in loaders:
                loader.load_state_dict(json.loads(json.dumps(state)))
                loader.set_epoch(0)
            for _, batches in zip(
                range(draw.randint(1, 4)), zip(*loaders, strict=True), strict=False
            ):
                seen += torch.stack(batches, 1).flatten().tolist()
                state = loaders[-1].state_dict()
        assert seen[:101] == whole and seen[101:] == whole[: len(seen) - 101]
        assert len(seen) < 101 + ranks


def test_a_state_from_the_end_of_an_epoch_goes_on_where_the_loop_was():
    loader, resumed = (ferrow.Loader(numbers(), 16, shuffle=True) for _ in range(2))
    inside = [loader.state_dict() for _ in loader][-1]
    after, second = loader.state_dict(), order(loader)
    resumed.load_state_dict(inside)
    assert (order(resumed), order(resumed)) == ([], second)
    resumed.load_state_dict(after)
    assert order(resumed) == second
    with pytest.raises(ValueError, match="the state has rows=40, and this has 41"):
        ferrow.Loader(numbers(41), 16, shuffle=True).load_state_dict(after)


def noisy(row):
    return row[0] + random.random() + np.random.rand() + torch.rand(())


def test_python_steps_draw_the_same_with_any_workers_and_ranks(tmp_path, caplog):
    train = ferrow.cached(Ramps(tmp_path, scale=0), "ramps", v2.Compose([v2.Identity(), noisy]))

    def draws(**options):
        loader = ferrow.Loader(train, 8, seed=1, **options)
        return [torch.cat([rows for rows, _ in loader]) for _ in range(2)]

    before = random.getstate(), torch.get_rng_state()
    first, second = draws(num_workers=0)
    assert random.getstate() == before[0] and torch.equal(torch.get_rng_state(), before[1])
    assert len(set(first.tolist() + second.tolist())) == 80
    assert len(caplog.messages) == 1 and "noisy (step 1 of transform) has no" in caplog.text
    assert_same(draws(num_workers=2), [first, second])
    assert_same(draws(num_workers=1, rank=1, world_size=2), [first[1::2], second[1::2]])


@dataclasses.dataclass
class Record:
    value: int


def values(rows):
    return [row.value for row in rows]


def test_a_collate_fn_gets_the_rows_under_spawn_too(monkeypatch):
    monkeypatch.setattr(multiprocessing, "Process", multiprocessing.get_context("spawn").Process)
    loader = ferrow.Loader(ferrow.cached(Calls(Record, 5)), 3, collate_fn=values, num_workers=1)
    assert list(loader) == [[0, 1, 2], [3, 4]]


class Odd(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("where", ["data set", "transform"])
@pytest.mark.parametrize(
    ("error", "raised"), [(OSError("no disk"), OSError), (Odd("no", "disk"), RuntimeError)]
)
def test_an_exception_comes_in_its_turn_with_its_row(workers, where, error, raised):
    def picky(id):
        if id == 19:
            raise error
        return id

    rows = Calls(picky) if where == "data set" else Calls(int)
    train = ferrow.cached(rows, "rows", picky if where == "transform" else None, version=1)
    seen = []
    with pytest.raises(raised, match=r"^row 19: .*disk") as caught:
        seen.extend(ferrow.Loader(train, 8, num_workers=workers))
    assert len(seen) == 2 and threads_and_children() == (0, 0)
    cause = caught.value.__cause__
    assert "in picky" in str(cause.__cause__) if workers else cause is error


def test_a_loop_that_catches_an_exception_goes_on_with_the_next_batch():
    rows = ferrow.cached(Calls(lambda id: id + 0 // (id - 19)), "rows", version=1)
    batches = iter(ferrow.Loader(rows, 8, num_workers=1))
    seen = [next(batches), next(batches)]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert order([*seen, *batches]) == [*range(16), *range(24, 40)]


def test_a_worker_that_dies_is_an_error():
    train = ferrow.cached(
        Calls(int), transform=lambda id: id if id != 19 else os.kill(os.getpid(), 9)
    )
    with pytest.raises(RuntimeError, match=r"killed by SIGKILL, while it had rows .*18, 19"):
        list(ferrow.Loader(train, 8, num_workers=2))


def test_wrong_arguments_are_named():
    cache = ferrow.Cache("sparse")
    cache.put_batch([0, 1, 5], np.arange(3))
    with pytest.raises(KeyError, match=r"row 2: .* lacks it"):
        list(ferrow.Loader(cache, 2))
    for rows, options, text in [
        ([1, 2], {}, r"takes ferrow.cached\(dataset\)"),
        (cache, {"batch_size": 0}, "batch_size must be from 1"),
        (cache, {"batch_size": None}, "batch_size must be an integer"),
        (cache, {"rank": 2, "world_size": 2}, "rank must be from 0 to 1"),
        (cache, {"rank": 0}, "both rank and world_size"),
        (cache, {"num_workers": -1}, "num_workers must be from 0"),
    ]:
        with pytest.raises((TypeError, ValueError), match=text):
            ferrow.Loader(rows, **{"batch_size": 1} | options)
    assert order(ferrow.Loader(numbers(3), 2**32)) == [0, 1, 2]


def test_stats_tell_waiting_from_the_step():
    loader = ferrow.Loader(numbers(), 8)
    stepping = 0
    for _ in loader:
        start = time.perf_counter()
        sum(range(100_000))
        stepping += time.perf_counter() - start
    stats = loader.stats()
    assert 0 < stats["waiting_seconds"] <= stats["seconds"] - stepping
    assert stats["waiting_share"] == stats["waiting_seconds"] / stats["seconds"]


def stuck(id):
    return id if id < 8 else signal.pause()


def test_leaving_the_loop_ends_threads_and_busy_workers_without_the_collector(tmp_path):
    gc.disable()
    try:
        for rows in (ferrow.cached(Ramps(tmp_path)), ferrow.cached(Calls(int), transform=stuck)):
            for _ in ferrow.Loader(rows, 8, num_workers=2):
                assert threads_and_children()[1] == 2
                break
            assert threads_and_children() == (0, 0)
    finally:
        gc.enable()


JOB = """
import multiprocessing, signal, sys
sys.modules["torch"] = None
import ferrow
rows = ferrow.cached(range(40), transform=lambda id: id if id < 8 else signal.pause())
batches = iter(ferrow.Loader(rows, 8, num_workers=2))
next(batches)
print(*(it.pid for it in multiprocessing.active_children()), flush=True)
if sys.argv[1] != "exit":
    next(batches)
"""


@pytest.mark.parametrize("end", ["exit", "SIGINT", "SIGKILL"])
def test_no_worker_outlives_its_program(end):
    def is_gone(pid):
        try:
            return "zombie" in Path(f"/proc/{pid}/status").read_text()
        except OSError:
            return True

    line = [sys.executable, "-c", JOB, end]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        workers = job.stdout.readline().split()
        if end != "exit":
            job.send_signal(getattr(signal, end))
        said = job.communicate(timeout=60)[1]
    assert len(workers) == 2 and said.count("Traceback") == (end == "SIGINT"), said
    wait_until(lambda: all(map(is_gone, workers)))


def test_without_pytorch_batches_are_numpy_arrays():
    program = """
import sys
sys.modules["torch"] = None
import ferrow, numpy as np
rows = [(np.full(2, i, np.uint8), {"n": i, "s": str(i)}) for i in range(3)]
for transform in (None, lambda it: it):
    (batch,) = ferrow.Loader(ferrow.cached(rows, transform=transform), 3)
    print(repr(batch).replace(" ", "").replace("\\n", ""))
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60
    )
    batch = "[array([[0,0],[1,1],[2,2]],dtype=uint8),{'n':array([0,1,2]),'s':['0','1','2']}]"
    assert done.stdout.split() == [batch, batch], done.stderr
