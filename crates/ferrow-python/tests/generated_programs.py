"""Makes a training script with its files and variables from a seed, and changes it."""

import itertools
import random
import re
from dataclasses import dataclass
from textwrap import indent

from generated_steps import FILES, RANDOM, REPEATABLE, STEPS

from ferrow._dataset.probes import probe_ids

ROWS = 20
UNPROBED = sorted(set(range(ROWS)) - set(probe_ids(ROWS)))

SCRIPT = """\
# Revision {noise}
import glob, importlib, os, random
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial, wraps
from pathlib import Path
from types import SimpleNamespace
import numpy as np, torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info
{top}

class Rows({base}):
{members}
    def __init__(self):
        self.transform = {transform}
{init}
    def row(self, index):
        values = [index]
{reads}
        return self.transform(index), values
{protocol}

if __name__ == "__main__":
    import generated_runs
    generated_runs.train(Rows(), globals())
"""
INDEXED = f"""\
def __len__(self):
    return {ROWS}
def __getitem__(self, index):
    return self.row(index)
"""
PROTOCOLS = {
    "indexed": INDEXED,
    "composed": INDEXED,
    "batched": INDEXED + "def __getitems__(self, ids):\n    return [self.row(it) for it in ids]",
    "iterable": f"def __iter__(self):\n    for it in range({ROWS}):\n        yield self.row(it)",
}
COMPOSE = """\
from torchvision.transforms import Compose
def jitter(number):
    return number + torch.rand(()).item()
"""


@dataclass
class Placed:
    """A step in a pipeline."""

    kind: str
    number: int
    value: int
    #: The row that reads it. It is no probe, so only the code or a miss can tell what it reads.
    rare: int
    is_in_every_row: bool

    @property
    def step(self):
        return STEPS[self.kind]

    def fill(self, text, noise=0):
        words = {"VALUE": self.value, "PARITY": self.value % 2, "DOTS": "." * self.value}
        words |= {"NOISE": noise, "RARE": self.rare, "ROWS": ROWS}
        # At the start of a line it is a decorator's.
        text = re.sub(r"(?m)(?<!^)@", str(self.number), text)
        return re.sub("|".join(words), lambda word: str(words[word[0]]), text)


class Program:
    def __init__(self, seed, folder):
        self.folder, self.random = folder, random.Random(seed)
        choose = self.random
        self.shape = choose.choice(["indexed", *PROTOCOLS])
        # Consecutive seeds go through all the kinds.
        kinds = [[*REPEATABLE][(seed * 4 + at) % len(REPEATABLE)] for at in range(4)]
        kinds += choose.sample([*REPEATABLE], choose.randrange(3))
        if self.shape != "iterable" and seed % 3 == 2:
            kinds.append([*RANDOM][seed // 3 % len(RANDOM)])
        choose.shuffle(kinds)
        self.steps = [
            Placed(kind, number, 1, choose.choice(UNPROBED), choose.random() < 0.2)
            for number, kind in enumerate(kinds)
        ]
        for placed in self.steps:
            # Only the probes try another worker.
            placed.is_in_every_row |= placed.kind.startswith("worker's")
        #: Rows that the script looks at before it wraps, which fills memos and opens handles.
        self.peeks = [it.rare for it in self.steps] if choose.random() < 0.25 else []
        self.noise = 0
        self._values = {it.number: itertools.count(2) for it in self.steps}
        self._written = {}

    @property
    def repeatable(self):
        return [it for it in self.steps if it.kind not in RANDOM]

    @property
    def must_be_warm(self):
        return not any(it.kind in RANDOM or it.step.is_opaque for it in self.steps)

    def change(self, placed):
        placed.value = next(self._values[placed.number])

    def change_after_wrapping(self):
        """A statement for `generated_runs.train`, and whether it edits a file."""
        changeable = [it for it in self.steps if it.step.change]
        if not changeable:
            return "", False
        placed = self.random.choice(changeable)
        before = placed.value
        self.change(placed)
        statement = placed.fill(placed.step.change, self.noise)
        # The next run starts from the old value, and must not get this one's rows.
        placed.value = before
        return statement, placed.kind in FILES

    def write(self):
        """Touches only the files that are to be different."""
        files = {"train.py": self._script(), f"results-{self.noise}.txt": "done"}
        files |= self._filled("files")
        for name in self._written.keys() - files.keys():
            (self.folder / name).unlink()
        for name, text in files.items():
            path = self.folder / name
            if not path.exists() or path.read_text() != text:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)
        self._written = files

    def variables(self):
        return self._filled("variables")

    def _filled(self, part):
        return {
            it.fill(name): it.fill(text, self.noise)
            for it in self.steps
            for name, text in getattr(it.step, part).items()
        }

    def _script(self):
        def lines(text_of, depth):
            texts = (it.fill(text_of(it), self.noise) for it in self.steps)
            return indent("\n".join(filter(None, texts)), "    " * depth)

        def read(placed):
            body = f"{placed.step.before}\nvalues.append({placed.step.read})".strip()
            return body if placed.is_in_every_row else "if index == RARE:\n" + indent(body, "    ")

        is_composed = self.shape == "composed"
        return SCRIPT.format(
            noise=self.noise,
            top=COMPOSE * is_composed + lines(lambda it: it.step.top, 0),
            base="IterableDataset" if self.shape == "iterable" else "Dataset",
            members=lines(lambda it: it.step.member, 1),
            transform="Compose([float, jitter, abs])" if is_composed else "float",
            init=lines(lambda it: it.step.init, 2),
            reads=lines(read, 2),
            protocol=indent(PROTOCOLS[self.shape], "    "),
        )
