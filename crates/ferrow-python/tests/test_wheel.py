"""The installed package does each of its jobs with NumPy alone, on any Python that it claims."""

import importlib.metadata
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from conftest import command

import ferrow


class Squares:
    def __len__(self):
        return 300

    def __getitem__(self, index):
        return np.full((3, 8, 8), index % 256, np.uint8), index


def test_it_brings_its_types_and_licences():
    files = {file.name: file for file in importlib.metadata.files("ferrow")}
    assert {"LICENSE", "py.typed", "_native.pyi"} <= files.keys()
    if "FROM_DIST" in os.environ:
        notices = files["LICENSE-THIRD-PARTY.txt"].read_text(encoding="utf-8")
        assert all(it in notices for it in ("Independent JPEG Group", "Amazon.com", "pyo3 v"))


def test_the_command_runs_the_demo():
    assert command("demo").returncode == 0


def test_a_loader_gives_every_row_once_in_each_epoch():
    loader = ferrow.Loader(ferrow.cached(Squares()), batch_size=64, shuffle=True)
    for _ in range(2):
        batches = [(np.asarray(images), np.asarray(ids)) for images, ids in loader]
        assert sorted(np.concatenate([ids for _, ids in batches])) == list(range(300))
        assert all((images[:, 0, 0, 0] == ids % 256).all() for images, ids in batches)
    assert loader.stats()["python_batches"] == 0


def test_threads_share_a_cache_under_the_gil_which_it_switches_on():
    cache = ferrow.Cache("rows")

    def use(first):
        ids = range(first, first + 500)
        cache.put_batch(ids, np.array(ids)[:, None].repeat(9, 1))
        return cache.get_batch(ids)[:, 8].tolist() == list(ids)

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(use, range(0, 20_000, 500)))
    assert getattr(sys, "_is_gil_enabled", lambda: True)()


def test_an_array_crosses_an_encrypted_connection(monkeypatch):
    monkeypatch.setenv("FERROW_SECRET", command("secret").stdout.strip())
    server = ferrow.Endpoint()
    connection = ferrow.Endpoint().connect(server.listen("tcp://127.0.0.1:0"))
    connection.send(sent := np.arange(100_000, dtype=np.float32))
    assert (server.recv(timeout=60)[1].value == sent).all()


PROGRAM = """
import pathlib, ferrow

SCALE = {scale}

class Rows:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {sign}index * SCALE + int(pathlib.Path("offset").read_text())

rows = ferrow.cached(Rows())
print(len(rows.cache) == 40, [rows[index] for index in range(40)][-1])
"""


def test_rows_are_reused_until_their_code_state_or_files_change(tmp_path):
    def run(scale=1, sign=""):
        (tmp_path / "train.py").write_text(PROGRAM.format(scale=scale, sign=sign))
        line = [sys.executable, "train.py"]
        return subprocess.check_output(line, cwd=tmp_path, text=True, timeout=120).strip()

    (tmp_path / "offset").write_text("0")
    assert [run(), run()] == ["False 39", "True 39"]
    assert [run(scale=2), run(sign="-")] == ["False 78", "False -39"]
    (tmp_path / "offset").write_text("100")
    assert run() == "False 139"
