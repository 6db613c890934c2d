"""Trains a small network on Fashion-MNIST, or on a folder of JPEG files, from `ferrow.Loader`.

    python fashion_mnist.py                  # decodes every image, once for all runs
    python fashion_mnist.py --no-cache       # a DataLoader, which reaches the same accuracy
    python fashion_mnist.py --photos FOLDER  # with a folder of files for each class

A run can stop in the middle of an epoch, and go on with another number of ranks:

    torchrun --nproc-per-node 2 fashion_mnist.py --checkpoint run.pt --stop-after 50
    torchrun --nproc-per-node 3 fashion_mnist.py --checkpoint run.pt

On several nodes, --pool keeps each image on one of them, and --local-order has each node train
mostly on its own. train.sbatch does that under Slurm.

The files are those of Debian's dataset-fashion-mnist, or of torchvision's FashionMNIST/raw.
"""

import argparse
import gzip
import os
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image, read_file
from torchvision.transforms import v2

import ferrow

SIDE = 32
TO_FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.3], [0.35])]


class FashionMnist(Dataset[tuple[Image.Image, int]]):
    def __init__(self, folder: Path) -> None:
        self.images = read_idx(folder / "train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        self.labels = read_idx(folder / "train-labels-idx1-ubyte.gz", 8)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        image = Image.fromarray(self.images[index]).resize((SIDE, SIDE), Image.Resampling.LANCZOS)
        return image, int(self.labels[index])


def read_idx(path: Path, header_bytes: int) -> np.typing.NDArray[np.uint8]:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


class Uncached(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, images: Any, transform: v2.Compose) -> None:
        self.images, self.transform = images, transform

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image, label = self.images[index]
        return self.transform(image), label


def loaders(options: argparse.Namespace) -> list[Any]:
    """For training, and for the tenth of the images that is held out."""
    images: Any
    if options.photos:
        images, rgb = (
            ImageFolder(options.photos, loader=read_file),
            partial(decode_image, mode="RGB"),
        )
        augment, center = (
            [rgb, v2.RandomResizedCrop(SIDE, (0.7, 1))],
            [rgb, v2.Resize((SIDE, SIDE))],
        )
    else:
        images, augment, center = FashionMnist(options.data), [v2.RandomCrop(SIDE, padding=1)], []
    order = np.random.default_rng(0).permutation(len(images))[: options.rows].tolist()
    training = [*augment, v2.RandomHorizontalFlip()], order[len(order) // 10 :], dict[str, int]()
    held_out = center, order[: len(order) // 10], {"rank": 0, "world_size": 1}
    made: list[Any] = []
    for steps, part, ranks in (training, held_out):
        transform = v2.Compose(steps + TO_FLOATS)
        if options.no_cache:
            rows = Subset(Uncached(images, transform), part)
            made.append(DataLoader(rows, options.batch, True, num_workers=options.workers))
        else:
            train: Any = ferrow.cached(images, transform=transform, pool=options.pool)
            settings: Any = {"seed": options.seed, "num_workers": options.workers, **ranks}
            settings["local_order"] = options.local_order
            made.append(ferrow.Loader(Subset(train, part), options.batch, True, **settings))
    return made


def run(options: argparse.Namespace) -> None:
    train, held_out = loaders(options)
    inputs = SIDE * SIDE * (3 if options.photos else 1)
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, options.classes)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    parts, first, steps = {"model": model, "optimizer": optimizer, "loader": train}, 0, 0
    if options.checkpoint and options.checkpoint.exists():
        saved = torch.load(options.checkpoint)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        first = saved["loader"]["epoch"]
    shared = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    is_first_rank = not dist.is_initialized() or dist.get_rank() == 0

    for epoch in range(first, options.epochs):
        start, rows = time.perf_counter(), 0
        for images, labels in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(shared(images), labels).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            rows, steps = rows + len(labels), steps + 1
            if steps == options.stop_after:
                break
        if is_first_rank:
            seconds = time.perf_counter() - start
            right = torch.cat([model(images).argmax(1) == labels for images, labels in held_out])
            accuracy = right.float().mean()
            print(
                f"epoch {epoch + 1}: {rows} rows a rank, {seconds:.1f} s, accuracy {accuracy:.3f}"
            )
            if options.checkpoint:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save(states, options.checkpoint)
        if steps == options.stop_after:
            break


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--rows", type=int, help="use only so many")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, help="go on from this file, and save to it")
    parser.add_argument("--stop-after", type=int, metavar="STEPS")
    parser.add_argument("--no-cache", action="store_true")
    parser.add_argument("--pool", action="store_true")
    parser.add_argument("--local-order", action="store_true")
    options = parser.parse_args()
    is_job = "WORLD_SIZE" in os.environ
    if options.no_cache and (options.checkpoint or is_job):
        parser.error("--no-cache runs on one rank, and without a checkpoint")
    if not (options.photos or options.data).is_dir():
        parser.error(f"{options.photos or options.data} is no folder; see --help for the files")
    options.classes = len(os.listdir(options.photos)) if options.photos else 10

    torch.manual_seed(options.seed)
    torch.set_num_threads(1)
    if is_job:
        dist.init_process_group("gloo")
    run(options)
    if is_job:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
