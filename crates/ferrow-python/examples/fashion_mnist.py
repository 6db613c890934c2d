"""Trains a small network on Fashion-MNIST, whose images are decoded once for all runs.

    python fashion_mnist.py              # decodes every image, once
    python fashion_mnist.py              # decodes only the probe rows
    python fashion_mnist.py --no-cache   # decodes in every epoch, and reaches the same loss

The files are those of Debian's dataset-fashion-mnist, or of torchvision's FashionMNIST/raw.
"""

import argparse
import gzip
import multiprocessing
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

import ferrow

SIDE = 32


class FashionMnist(Dataset[tuple[torch.Tensor, int]]):
    """Everything that is the same in each epoch: decode, resize, normalise."""

    def __init__(self, folder: Path, rows: int) -> None:
        images = read_idx(folder / "train-images-idx3-ubyte.gz", header_bytes=16)
        self.images = images.reshape(-1, 28, 28)[:rows]
        self.labels = read_idx(folder / "train-labels-idx1-ubyte.gz", header_bytes=8)[:rows]
        self.decoded = multiprocessing.Value("q", 0)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        with self.decoded.get_lock():
            self.decoded.value += 1
        image = Image.fromarray(self.images[index]).resize((SIDE, SIDE), Image.Resampling.LANCZOS)
        pixels = torch.from_numpy(np.array(image)).float()
        return ((pixels / 255 - 0.286) / 0.353).unsqueeze(0), int(self.labels[index])


def read_idx(path: Path, header_bytes: int) -> np.typing.NDArray[np.uint8]:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def augment(image: torch.Tensor) -> torch.Tensor:
    """What differs in each epoch, and so runs after the cache."""
    return image.flip(-1) if torch.rand(()) < 0.5 else image


class Augmented(Dataset[tuple[torch.Tensor, int]]):
    """The same without a cache."""

    def __init__(self, images: FashionMnist) -> None:
        self.images = images

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image, label = self.images[index]
        return augment(image), label


def train(loader: DataLoader[Any], epochs: int) -> None:
    model = nn.Sequential(nn.Flatten(), nn.Linear(SIDE * SIDE, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for epoch in range(1, epochs + 1):
        start, total = time.perf_counter(), 0.0
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.6f}, {time.perf_counter() - start:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--rows", type=int, default=60_000, help="use only the first so many")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-cache", action="store_true")
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    torch.set_num_threads(1)
    try:
        images = FashionMnist(options.data, options.rows)
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing: install dataset-fashion-mnist, or give --data")
    rows: Any = (
        Augmented(images)
        if options.no_cache
        else ferrow.cached(images, name="fashion-mnist", transform=augment)
    )
    loader = DataLoader(rows, batch_size=256, shuffle=True, num_workers=options.workers)
    train(loader, options.epochs)
    print(f"decoded {images.decoded.value} images")


if __name__ == "__main__":
    main()
