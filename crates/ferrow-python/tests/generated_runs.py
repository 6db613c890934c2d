"""Runs generated scripts, each in a fork of this process, which spares them the import of torch.

It takes a run from each line of its input, and answers with a line that has the exit status.
"""

import gc
import json
import multiprocessing
import os
import random
import runpy
import signal
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

import ferrow


def train(data, scope):
    """What a generated script does with its data set."""
    run = json.loads(sys.argv[1])
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(run["seed"])
    for index in run["peeks"]:
        data.row(index)
    rows = ferrow.cached(data) if run["is_cached"] else data
    report = {"epochs": [], "caches": [state_of(rows)]}
    for epoch in run["epochs"]:
        exec(epoch["change"], scope, {"data": data})
        loader = DataLoader(
            list(rows) if isinstance(rows, IterableDataset) else rows,
            batch_size=4,
            sampler=epoch["ids"],
            collate_fn=list,
            num_workers=epoch["workers"],
            multiprocessing_context=epoch["start"] if epoch["workers"] else None,
        )
        report["epochs"].append([row for batch in loader for row in batch])
    report["caches"].append(state_of(rows))
    report["explanation"] = rows.explain() if run["is_cached"] else ""
    Path(run["report"]).write_text(json.dumps(report))


def state_of(rows):
    cache = getattr(rows, "cache", None)
    return cache is not None and [cache.fingerprint, len(cache), cache.stats()["misses"]]


def run_script(line):
    run = json.loads(line)
    signal.alarm(120)
    os.dup2(os.open(run["log"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    os.dup2(2, 1)
    os.chdir(run["folder"])
    os.environ.update(run["variables"])
    sys.path.insert(0, run["folder"])
    sys.argv[1:] = [line]
    runpy.run_path(f"{run['folder']}/train.py", run_name="__main__")


def serve():
    import torchvision  # noqa: F401

    warnings.filterwarnings("ignore", "This DataLoader will create")
    multiprocessing.set_forkserver_preload(["torch"])
    gc.freeze()
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            try:
                run_script(line)
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        print(os.waitpid(child, 0)[1], flush=True)
