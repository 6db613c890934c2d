"""What rows read from outside their process: a later run notices it, or does not get the rows.

Row 13 is no probe, so only the record of a miss can tell what it read.
"""

import ctypes
import http.server
import mmap
import multiprocessing
import os
import queue
import sqlite3
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import shared_memory
from pathlib import Path

import datasets
import h5py
import lmdb
import numpy as np
import pytest
import torch
from conftest import command
from PIL import Image
from ramps import Calls
from torch.utils.data import DataLoader
from torchvision.io import read_file

import ferrow

pytestmark = pytest.mark.filterwarnings("error::ferrow.CacheWarning")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rare(read):
    return Calls(lambda index: read() if index == 13 else 0)


def run(dataset, workers=0):
    """Row 13 of a new run, and how many rows that found."""
    train = ferrow.cached(dataset)
    found = len(train.cache)
    return list(DataLoader(train, None, num_workers=workers))[13], found


def replace(path, data):
    """With the same modification time, as an archive might have it."""
    old = os.stat(path)
    Path(path).write_bytes(data)
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))


def through_a_descriptor_of_its_folder():
    folder = os.open("labels", os.O_RDONLY)
    with open(os.open("13.txt", os.O_RDONLY, dir_fd=folder), "rb") as file:
        os.close(folder)
        return file.read()[0]


def in_c():
    libc = ctypes.CDLL("libc.so.6")
    libc.fopen.restype = ctypes.c_void_p
    file = ctypes.c_void_p(libc.fopen(b"labels/13.txt", b"r"))
    return (libc.fgetc(file), libc.fclose(file))[0]


def in_a_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(Path("labels/13.txt").read_bytes).result()[0]


READERS = {
    "Python": lambda: Path("labels/13.jpg").with_suffix(".txt").read_bytes()[0],
    "NumPy": lambda: int(np.fromfile("labels/13.txt", np.uint8)[0]),
    "a mapping": lambda: int(np.memmap("labels/13.txt", mode="r")[0]),
    "torchvision": lambda: int(read_file("labels/13.txt")[0]),
    "libc": in_c,
    "openat": through_a_descriptor_of_its_folder,
    "a thread": in_a_thread,
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_changed_file_starts_a_new_cache_and_others_change_nothing(read, workers, caplog):
    Path("labels").mkdir()
    Path("labels/13.txt").write_bytes(b"\1")
    assert run(rare(read), workers) == (1, 0)
    Path("model.ckpt").touch()
    Path("labels/notes.txt").touch()
    assert run(rare(read), workers) == (1, 40)
    replace("labels/13.txt", b"\2")
    assert run(rare(read), workers) == (2, 0)
    assert "labels/13.txt changed" in caplog.text
    assert run(rare(read), workers) == (2, 40)


@pytest.mark.parametrize(
    "look",
    [
        lambda: os.path.exists("more/a"),
        lambda: os.access("more/a", os.R_OK),
        lambda: len(os.listdir("more")),
        lambda: len(list(Path().glob("more/*"))),
        lambda: sum(len(files) for _, _, files in os.walk("more")),
    ],
)
def test_a_look_up_that_failed_and_a_listing_count(look):
    Path("more").mkdir()
    assert [run(rare(look)), run(rare(look))] == [(0, 0), (0, 40)]
    Path("more/a").touch()
    assert run(rare(look)) == (1, 0)


@pytest.mark.parametrize("path", [Path, lambda name: Path(name).resolve()])
def test_a_link_that_leads_elsewhere_counts(path):
    for name in "ab":
        Path(name).mkdir()
        Path(name, "row").write_text(name)
    for name in "aba":
        Path("current").unlink(missing_ok=True)
        Path("current").symlink_to(name)
        assert run(rare(lambda: path("current/row").read_text()))[0] == name


def test_a_relative_path_follows_the_working_directory(tmp_path):
    for name in "ab":
        Path(name).mkdir()
        Path(name, "row").write_text(name)
    train = ferrow.cached(rare(lambda: Path("row").read_text()))
    for name in "ab":
        os.chdir(tmp_path / name)
        assert train[13] == name


def test_files_that_a_row_makes_for_itself_are_no_inputs():
    def read():
        import tempfile

        with tempfile.TemporaryDirectory(dir="/tmp") as folder, open("log", "a") as log:
            print("computed", file=log)
            Path(folder, "frame").write_text("7")
            return Path(folder, "frame").read_text()

    assert [run(rare(read)), run(rare(read))] == [("7", 0), ("7", 40)]


def test_a_file_that_a_memo_remembers_counts_for_the_rows_that_use_the_memo():
    def job():
        memo = {}

        def row(index):
            if index in (12, 13):
                memo["text"] = memo.get("text") or Path("table").read_text()
                return memo["text"] if index == 13 else 1 / 0

        train = ferrow.cached(Calls(row))
        with pytest.raises(ZeroDivisionError):
            train[12]
        return train[13]

    for text in ("old", "new"):
        Path("table").write_text(text)
        assert job() == text


def write_hdf5(value):
    with h5py.File("rows.h5", "w") as file:
        file["rows"] = [0] * 13 + [value] + [0] * 26


def write_lmdb(value):
    with lmdb.open("store") as store, store.begin(write=True) as transaction:
        transaction.put(b"13", bytes([value]))


def write_bytes(value):
    Path("rows").write_bytes(bytes([0] * 13 + [value] + [0] * 26))


def open_hdf5():
    file = h5py.File("rows.h5")
    rows = file["rows"]
    rows[:]  # HDF5 now has them in a buffer.
    return Calls(lambda index: int(rows[index])), file


def open_lmdb():
    store = lmdb.open("store", readonly=True)

    def row(index):
        with store.begin() as transaction:
            return transaction.get(str(index).encode(), b"\0")[0]

    return Calls(row), store


def open_descriptor():
    file = open("rows", "rb")  # noqa: SIM115
    number = os.dup2(file.fileno(), 200)
    return Calls(lambda index: os.pread(number, 1, index)[0]), file


def open_mapping():
    with open("rows", "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    return Calls(lambda index: mapping[index]), mapping


@pytest.mark.parametrize(
    ("write", "open_it"),
    [
        (write_hdf5, open_hdf5),
        (write_lmdb, open_lmdb),
        (write_bytes, open_descriptor),
        (write_bytes, open_mapping),
    ],
)
def test_a_file_that_was_open_or_mapped_already_counts(write, open_it):
    def job():
        dataset, handle = open_it()
        with handle:
            return run(dataset)

    write(1)
    assert [job(), job()] == [(1, 0), (1, 40)]
    write(2)
    assert job() == (2, 0)


def test_a_file_that_a_hugging_face_table_names_counts():
    def job():
        paths = [f"{index}.png" for index in range(40)]
        table = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())
        train = ferrow.cached(table)
        return len(train.cache), train[13]["image"].getpixel((0, 0))

    for index in range(40):
        Image.new("L", (2, 2), 1).save(f"{index}.png")
    assert [job(), job()] == [(0, 1), (1, 1)]
    Image.new("L", (2, 2), 2).save("13.png")
    assert job() == (0, 2)


def test_an_edit_to_any_module_of_a_library_counts(tmp_path):
    package = tmp_path / "site-packages" / "library"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(
        "from library import inner\ndef row(i): return inner.value() if i == 13 else 0"
    )
    script = """
import ferrow, library
class Rows:
    def __len__(self): return 40
    def __getitem__(self, index): return library.row(index)
print(list(ferrow.cached(Rows()))[13])"""
    path = os.pathsep.join([str(package.parent), *sys.path])
    for value in "12":
        (package / "inner.py").write_text(f"def value(): return {value}")
        line = [sys.executable, "-B", "-c", script]
        assert (
            subprocess.check_output(line, env=os.environ | {"PYTHONPATH": path})[:1].decode()
            == value
        )


def getenv_in_c():
    libc = ctypes.CDLL("libc.so.6")
    libc.getenv.restype = ctypes.c_char_p
    return (libc.getenv(b"MODE") or b"").decode()


@pytest.mark.parametrize("read", [lambda: os.environ.get("MODE", ""), getenv_in_c])
def test_a_variable_counts_and_others_do_not(read, monkeypatch, caplog):
    assert run(rare(read)) == ("", 0)
    monkeypatch.setenv("OTHER", "1")
    assert run(rare(read)) == ("", 40)
    monkeypatch.setenv("MODE", "hunter2")
    assert run(rare(read)) == ("hunter2", 0)
    assert "variable MODE changed" in caplog.text and "hunter2" not in caplog.text


def read_mode(mode, wrapped, turn, results):
    os.environ["MODE"] = mode
    train = ferrow.cached(rare(lambda: os.environ["MODE"]))
    wrapped.wait(60)
    with turn:
        results.put((mode, train[13]))


def test_two_runs_at_once_whose_variables_differ_get_their_own_rows():
    fork = multiprocessing.get_context("fork")
    shared = fork.Barrier(2), fork.Lock(), fork.Queue()
    jobs = [fork.Process(target=read_mode, args=(mode, *shared)) for mode in "ab"]
    for job in jobs:
        job.start()
    assert sorted(shared[2].get(timeout=60) for _ in jobs) == [("a", "a"), ("b", "b")]
    for job in jobs:
        job.join()


class Says(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(Path("value").read_bytes())

    def log_message(self, *_):
        pass


@pytest.fixture
def url():
    with http.server.HTTPServer(("127.0.0.1", 0), Says) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def download(url):
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read()


@pytest.mark.parametrize("is_rare", [False, True])
@pytest.mark.parametrize("cause", ["a socket", "a child process"])
def test_what_cannot_be_checked_keeps_the_rows_to_their_run(cause, is_rare, url):
    def row(index):
        if is_rare and index != 13:
            return b""
        return download(url) if cause == "a socket" else subprocess.check_output(["cat", "value"])

    for value in (b"old", b"old", b"new"):
        Path("value").write_bytes(value)
        with pytest.warns(ferrow.CacheWarning, match=f"{cause}.*version=") as said:
            train = ferrow.cached(Calls(row, 20))
            assert len(train.cache) == 0 and list(train)[13] == value
        Path("value").unlink()
        assert list(DataLoader(train, None, num_workers=1))[13] == value and len(said) == 1


def test_a_name_and_a_version_keep_such_rows_for_later_runs(url):
    for value in (b"old", b"new"):
        Path("value").write_bytes(value)
        assert ferrow.cached(Calls(lambda _: download(url)), "remote", version=1)[13] == b"old"


def test_data_that_no_walk_can_read_keeps_the_rows_to_their_run():
    database, waiting = sqlite3.connect(":memory:"), queue.Queue()
    memory = shared_memory.SharedMemory(create=True, size=40)
    name = memory.name

    def attach(index):
        attached = shared_memory.SharedMemory(name)
        return (attached.buf[index], attached.close())[0]

    for row, cause in [
        (lambda _: database.execute("select 1").fetchone(), "sqlite3.Connection"),
        (lambda _: waiting.qsize(), "a queue"),
        (lambda index: memory.buf[index], "shared memory"),
        (attach, "shared memory"),
        (lambda _: len(os.environ.copy()), "the whole environment"),
    ]:
        for _ in range(2):
            with pytest.warns(ferrow.CacheWarning, match=cause):
                train = ferrow.cached(Calls(row))
            assert len(train.cache) == 0 and train[13] == row(13) and len(train.cache) == 1
    memory.close()
    memory.unlink()


def test_a_shared_array_is_known_by_its_contents():
    shared = multiprocessing.Array("i", 40)
    dataset = Calls(lambda index: shared[index])
    assert [run(dataset), run(dataset)] == [(0, 0), (0, 40)]
    train = ferrow.cached(dataset)
    shared[13] = 7
    assert train[13] == 7 and run(dataset)[0] == 7


def test_an_entry_of_a_large_array_that_changes_after_wrapping_spoils_no_later_run(monkeypatch):
    monkeypatch.setattr("ferrow._dataset.pipeline._AUDIT_RATIO", 0)
    labels = np.zeros(100_000, int)
    train = ferrow.cached(torch.utils.data.Subset(labels, range(40)))
    labels[13] = 7
    assert train[13] == 7
    labels[13] = 0
    assert ferrow.cached(torch.utils.data.Subset(labels, range(40)))[13] == 0


def test_rows_whose_record_of_inputs_is_lost_are_not_used(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FERROW_SPILL_DIR", str(tmp_path / "spill"))
    Path("row").write_text("old")
    dataset = rare(lambda: Path("row").read_text())
    assert run(dataset) == ("old", 0)
    command("cache", "stop")
    assert run(dataset) == ("old", 40)
    command("cache", "stop")
    (log,) = (it for it in Path("spill").glob("*.rows") if b"probe row" in it.read_bytes())
    os.truncate(log, log.read_bytes().index(b"probe row"))
    Path("row").write_text("new")
    assert run(dataset) == ("new", 0)
