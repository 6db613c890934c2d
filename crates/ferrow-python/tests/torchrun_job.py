"""One rank of the job in test_torchrun.py. It reports each training run as a line of JSON.

The first worker group trains once and fails. The second trains on the rows that it finds, again
while a server is killed, and last without a cache.
"""

import json
import os
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from ramps import Log
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

import ferrow


class Photos:
    def __init__(self, root, log):
        self.files, self.log = sorted(root.glob("*.jpg")), log

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        self.log.add(index)
        pixels = np.array(Image.open(self.files[index]).resize((128, 128)), np.float32)
        return torch.from_numpy(pixels / 255), index % 2


class Augmented(Photos):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return augment(image), label


class SplitsByRank(IterableDataset):
    def __iter__(self):
        return iter(range(dist.get_rank(), 30, dist.get_world_size()))


def augment(image):
    return (image.flip(1) if torch.rand(()) < 0.5 else image)[:4, :4].flatten()


def train(photos, workers=0, prefetch=False, midway=lambda: None):
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(48, 2))
    sampler = DistributedSampler(photos)
    batches = BatchSampler(sampler, 8, drop_last=False)
    batches = photos.prefetching(batches) if prefetch else batches
    loader, losses = DataLoader(photos, batch_sampler=batches, num_workers=workers), []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for step, (images, labels) in enumerate(loader):
            if (epoch, step) == (1, 2):
                midway()
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            model.zero_grad()
            loss.backward()
            for weight in model.parameters():
                weight.data -= 0.05 * weight.grad
            losses.append(loss.item())
    return losses


def main(folder):
    dist.init_process_group("gloo")
    reports, log = folder / "reports", Log(folder)
    is_restarted = reports.exists()
    photos = ferrow.cached(Photos(Path("photos"), log), transform=augment, pool=True)
    servers = photos.cache.stats()["servers"]

    def report(run, losses, **more):
        dist.barrier()
        if dist.get_rank() == 0:
            with open(reports, "a") as file:
                said = {"run": run, "losses": losses, "decoded": log.take(), "servers": servers}
                print(json.dumps(said | more), file=file)
        dist.barrier()

    def kill_server():
        if dist.get_rank() == 0:
            os.kill(servers[-1]["pid"], signal.SIGKILL)

    if not is_restarted:
        report("cold", train(photos, workers=1))
        sys.exit("failing on purpose")
    report(
        "warm", train(photos, prefetch=True), stream=list(ferrow.cached(SplitsByRank(), pool=True))
    )
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        losses = train(photos, prefetch=True, midway=kill_server)
    report(
        "killed",
        losses,
        warnings=[str(it.message) for it in said if it.category is ferrow.CacheWarning],
    )
    report("plain", train(Augmented(Path("photos"), log)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
