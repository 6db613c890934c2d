"""Feeds a GPU from `ferrow.Loader`, or from a batch that needs no loading."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from harness import hear, private_server
from loader import FLOATS, arrays_of, original
from photos import BATCH, files_in, serve
from torchvision.transforms import v2

import ferrow

DEVICE = "cuda"
TRAINING_CORES, READERS = 4, 12

Epoch = Callable[[], Iterable[int]]


def training_step(name: str) -> Callable[[Any, Any], None]:
    model = torchvision.models.get_model(name).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(images: Any, labels: Any) -> None:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss: Any = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def feeding(is_ours: bool, work: str, dataset: Any) -> Epoch:
    trains = work != "copy"
    step = training_step(work) if trains else lambda *_: None
    train = ferrow.cached(dataset, transform=v2.Compose(FLOATS))
    cores = TRAINING_CORES if trains else None
    loader = ferrow.Loader(
        train, BATCH, True, device=DEVICE, num_workers=cores, channels_last=trains
    )
    images, labels = next(iter(loader))
    host = torch.empty(images.shape, dtype=torch.uint8, pin_memory=True)

    def bare() -> Iterator[tuple[Any, Any]]:
        for _ in range(len(loader)):
            yield images if trains else host.to(DEVICE, non_blocking=True), labels

    def epoch() -> Iterator[int]:
        for batch in loader if is_ours else bare():
            step(*batch)
            yield BATCH
        torch.cuda.synchronize()

    return epoch


def reading(is_ours: bool, dataset: Any) -> Epoch:
    cache = arrays_of(dataset)
    batches = np.random.default_rng(0).permutation(len(cache)).reshape(-1, BATCH)
    outs = [cache.get_batch(batches[0]) for _ in range(READERS)]
    private = [] if is_ours else [cache.get_batch(range(len(cache))) for _ in range(READERS)]
    threads = ThreadPoolExecutor(READERS)

    def read(reader: int) -> int:
        for ids in np.roll(batches, reader, 0):
            if is_ours:
                cache.get_batch(ids, outs[reader])
            else:
                private[reader].take(ids, 0, outs[reader], "clip")
        return batches.size

    return lambda: threads.map(read, range(READERS))


def main() -> None:
    contender, folders, settings = hear()
    work, rows, is_ours = settings["work"], settings["rows"], contender == "Ferrow"
    with private_server(), tempfile.TemporaryDirectory() as scratch:
        files_in(Path(scratch), folders, rows)
        dataset = original(work, Path(scratch), rows)
        if work == "threads":
            serve(reading(is_ours, dataset), rows * READERS, settings["seconds"])
        else:
            serve(feeding(is_ours, work, dataset), rows, settings["seconds"])


if __name__ == "__main__":
    main()
