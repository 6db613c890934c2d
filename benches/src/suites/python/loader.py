"""Runs epochs of `ferrow.Loader`, of a `DataLoader`, or of bare calls of `get_batch`."""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import hear, private_server, tell
from photos import BATCH, CORES, SIDE, files_in, serve
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image, read_file
from torchvision.transforms import v2

import ferrow

CROP = [v2.RandomCrop(SIDE), v2.RandomHorizontalFlip()]
FLOATS = [*CROP, v2.ToDtype(torch.float32, scale=True)]
JPEG = [decode_image, v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()]
STEPS = {"crop": CROP, "floats": FLOATS, "jpeg": JPEG}


def decoding(side: int) -> list[Any]:
    return [v2.Resize(side), v2.CenterCrop(side), v2.PILToTensor()]


def original(work: str, root: Path, rows: int) -> Any:
    if work == "small":
        pixels = np.random.default_rng(0).integers(0, 256, (rows, 784), np.uint8)
        return list(zip(pixels, range(rows), strict=True))
    if work == "jpeg":
        return ImageFolder(root, loader=read_file)
    return ImageFolder(root, v2.Compose(decoding(SIDE if work == "plain" else 256)))


def arrays_of(dataset: Any) -> ferrow.Cache:
    cache = ferrow.Cache("arrays")
    for id in range(len(dataset)):
        cache.put(id, np.asarray(dataset[id][0]))
    return cache


def warm(contender: str, work: str, dataset: Any, seconds: float) -> None:
    rows = len(dataset)
    if contender == "get_batch":
        cache, order = arrays_of(dataset), np.random.default_rng(0).permutation(rows)
        batches = np.split(order, range(BATCH, rows, BATCH))
        return serve(lambda: (len(cache.get_batch(ids)) for ids in batches), rows, seconds)
    if (work, contender) == ("small", "Ferrow"):
        alone = ferrow.Loader(arrays_of(dataset), BATCH, shuffle=True)
        return serve(lambda: (it.shape[0] for it in alone), rows, seconds)
    train: Any = ferrow.cached(
        dataset, transform=v2.Compose(STEPS[work]) if work in STEPS else None
    )
    loader = (
        DataLoader(train, BATCH, shuffle=True, num_workers=CORES, persistent_workers=True)
        if contender == "DataLoader"
        else ferrow.Loader(train, BATCH, shuffle=True)
    )
    serve(lambda: (labels.shape[0] for _, labels in loader), rows, seconds)


def first(contender: str, root: Path) -> None:
    """Answers each request with the seconds from the folder to the end of its first epoch."""
    tell("ready")
    while hear():
        start, cache = time.perf_counter(), None
        if contender == "Ferrow":
            train = ferrow.cached(original("first", root, 0), transform=v2.Compose(CROP))
            cache, loader = train.cache, iter(ferrow.Loader(train, BATCH, shuffle=True))
        else:
            train = ImageFolder(root, v2.Compose(decoding(256) + CROP))
            loader = iter(DataLoader[Any](train, BATCH, shuffle=True, num_workers=CORES))
        assert sum(len(labels) for _, labels in loader) == len(train)
        seconds = time.perf_counter() - start
        if cache is not None:
            assert len(cache) == len(train), "the cache is short"
            cache.drop()
        tell(seconds)


def main() -> None:
    contender, folders, settings = hear()
    work, rows = settings["work"], settings["rows"]
    with private_server(), tempfile.TemporaryDirectory() as scratch:
        if work != "small":
            files_in(Path(scratch), folders, rows)
        if work == "first":
            return first(contender, Path(scratch))
        warm(contender, work, original(work, Path(scratch), rows), settings["seconds"])


if __name__ == "__main__":
    main()
