"""Runs epochs of a DataLoader over JPEG files, or over Fashion-MNIST."""

import gzip
import multiprocessing
import os
import tempfile
import time
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from harness import hear, private_server, tell
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms

import ferrow

Row = tuple[torch.Tensor, int]


class Photos(Dataset[Row]):
    """JPEG files, decoded to 3 x 224 x 224 bytes."""

    def __init__(self, files: list[str]) -> None:
        self.files = files
        self.decode = transforms.Compose([transforms.Resize((224, 224)), transforms.PILToTensor()])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Row:
        with Image.open(self.files[index]) as image:
            return self.decode(image.convert("RGB")), index


def photos_in(folders: list[str], rows: int, scratch: Path) -> Photos:
    """The files are used again and again until there are `rows`, each time under a new name."""
    files = sorted(path for folder in folders for path in Path(folder).rglob("*.jp*g"))
    assert files, f"there are no JPEG files in {folders}"
    links = [scratch / f"{index}.jpg" for index in range(rows)]
    for link, file in zip(links, cycle(files)):
        link.symlink_to(file.absolute())
    return Photos(list(map(str, links)))


def fashion_in(folders: list[str], rows: int, scratch: Path) -> Any:
    (raw := scratch / "FashionMNIST/raw").mkdir(parents=True)
    for file in Path(*folders).glob("*.gz"):
        (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    fashion = datasets.FashionMNIST(scratch, transform=transforms.ToTensor())
    assert len(fashion) == rows
    return fashion


def load(rows: Any, settings: dict[str, Any]) -> DataLoader[Row]:
    workers = settings["workers"]
    return DataLoader(
        rows, settings["batch"], shuffle=True, num_workers=workers, persistent_workers=workers > 0
    )


def epoch(loader: DataLoader[Row]) -> int:
    return sum(len(labels) for _, labels in loader)


def check(rows: Any, original: Any) -> None:
    for index in range(0, len(original), 61):
        (image, label), expected = rows[index], original[index]
        assert torch.equal(image, expected[0]) and label == expected[1], "a row has the wrong bytes"


def warm(photos: Photos, settings: dict[str, Any]) -> None:
    """Answers each request with the rows a second of the epochs that fit the time."""
    rows = ferrow.cached(photos) if settings["cached"] else [photos[i] for i in range(len(photos))]
    loader = load(rows, settings)
    for _ in range(3):
        epoch(loader)
    check(rows, photos)
    tell("ready")
    while hear():
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < settings["seconds"]:
            count += epoch(loader)
        tell(count / (time.perf_counter() - start))


def first(original: Any, settings: dict[str, Any]) -> None:
    """Answers each request with the seconds from the data set to the end of its first epoch."""
    for index in range(min(len(original), 1024)):
        original[index]
    tell("ready")
    while hear():
        start = time.perf_counter()
        rows: Any = ferrow.cached(original) if settings["cached"] else original
        loader = load(rows, settings)
        epoch(loader)
        seconds = time.perf_counter() - start
        if settings["cached"]:
            assert len(rows.cache) == len(original), "the cache is short"
            check(rows, original)
            rows.cache.drop()
        del loader, rows
        tell(seconds)


def job(photos: Photos, settings: dict[str, Any], report: Any, measured: Any) -> None:
    rows: Any = ferrow.cached(photos)
    loader = load(rows, settings)
    for _ in range(2):
        epoch(loader)
    workers = [worker.pid for worker in multiprocessing.active_children()]
    report.put([os.getpid(), *workers, rows.cache.stats()["servers"][0]["pid"]])
    measured.wait()


def jobs(photos: Photos, settings: dict[str, Any]) -> None:
    """Names the processes of four jobs and their server after two epochs, and keeps them."""
    fork = multiprocessing.get_context("fork")
    report, measured = fork.Queue(), fork.Event()
    started = [
        fork.Process(target=job, args=(photos, settings, report, measured)) for _ in range(4)
    ]
    for process in started:
        process.start()
    try:
        tell([os.getpid(), *{process for _ in started for process in report.get(timeout=110)}])
        hear()
    finally:
        measured.set()
        for process in started:
            process.join()


def main() -> None:
    work, folders, settings = hear()
    with ExitStack() as cleanup:
        if settings["cached"]:
            cleanup.enter_context(private_server())
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        make = {"Photos": photos_in, "Fashion": fashion_in}[settings["data"]]
        original = make(folders, settings["rows"], scratch)
        {"warm": warm, "first": first, "jobs": jobs}[work](original, settings)


if __name__ == "__main__":
    main()
