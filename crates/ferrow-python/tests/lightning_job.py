"""Trains on a folder of photos with two ranks, and adds each rank's losses to a file."""

import argparse
import json
import socket
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader
from torchvision.transforms.functional import pil_to_tensor

import ferrow


def load(path):
    with open("decoded.txt", "a") as log:
        log.write(f"{path}\n")
    return default_loader(path)


def load_after_asking(path):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.send(b"!")
        ours.recv(1)
    return load(path)


class Photos(lightning.LightningDataModule):
    def __init__(self, options):
        super().__init__()
        self.save_hyperparameters(options)
        self.size = 8

    def setup(self, stage):
        self.rows = ImageFolder(
            self.hparams.folder,
            lambda image: pil_to_tensor(image.resize((self.size, self.size))),
            loader=load_after_asking if self.hparams.socket else load,
        )
        if self.hparams.cached:
            self.rows = ferrow.cached(self.rows, "photos")

    def train_dataloader(self):
        return DataLoader(self.rows, 2, shuffle=True, num_workers=1)


class Model(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.layer, self.lr, self.losses = torch.nn.Linear(3 * 8 * 8, 2), lr, []

    def training_step(self, batch):
        images, labels = batch
        loss = torch.nn.functional.cross_entropy(self.layer(images.flatten(1) / 255), labels)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--cached", action="store_true")
parser.add_argument("--socket", action="store_true")
options = parser.parse_args()

lightning.seed_everything(0)
model = Model(options.lr)
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, enable_progress_bar=False
)
trainer.fit(model, Photos(options))
Path(f"losses-{trainer.global_rank}.json").write_text(json.dumps(model.losses))
trainer.strategy.barrier()
