"""Data sets that record, across processes, which rows they compute."""

from collections import Counter

import torch
from torch.utils.data import DataLoader, Dataset

#: Eight rows are probed, twice each.
PROBES = 16


class Calls:
    """Rows from a function."""

    def __init__(self, function, rows=40):
        self.function, self.rows = function, rows

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        return self.function(index)


class Log:
    def __init__(self, folder):
        self.path = folder / "computed.txt"
        #: Optionally, a `multiprocessing.Value` and a shared tensor that count too.
        self.shared = None

    def add(self, index):
        if self.shared:
            self.shared[0].value += 1
            self.shared[1].add_(1)
        with open(self.path, "a") as file:
            file.write(f"{index}\n")

    def take(self):
        """How often each row was computed since the last call."""
        counts = Counter(map(int, self.path.read_text().split()) if self.path.exists() else ())
        self.path.write_text("")
        return counts


class Ramps(Dataset):
    """Row i is a tensor full of i times scale, and the label i."""

    classes = ("even", "odd")

    def __init__(self, folder, rows=40, scale=1, width=4):
        self.log, self.rows, self.scale, self.width = Log(folder), rows, scale, width

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        self.log.add(index)
        return torch.full((self.width,), float(index * self.scale)), index


def firsts(dataset, **loading):
    """The first number of each row, by its label, from one epoch."""
    loader = dataset if isinstance(dataset, DataLoader) else DataLoader(dataset, 8, **loading)
    found = {}
    for rows, labels in loader:
        found.update(zip(labels.tolist(), rows[:, 0].tolist(), strict=True))
    return [found[label] for label in sorted(found)]
