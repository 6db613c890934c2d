"""Usage: epochs.py local|usual. Reads three epochs from a pool, of which one is resumed."""

import sys

import numpy as np
import pytest
import torch.distributed as dist

import ferrow

ROWS, IS_LOCAL = 3000, sys.argv[1] == "local"


class Rows:
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return np.full(4096, index, np.int32)


def loader(local_order=IS_LOCAL):
    return ferrow.Loader(rows, 50, shuffle=True, num_workers=1, local_order=local_order)


def ids(batch):
    assert (batch == batch[:, :1]).all()
    return batch[:, 0].tolist()


def check(own):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    assert sorted(id for part in everyone for id in part) == list(range(ROWS))


dist.init_process_group("gloo")
rows = ferrow.cached(Rows(), pool=True)
first = loader()
for _ in range(2):
    check([id for batch in first for id in ids(batch)])

start = ids(next(iter(first)))
second, other = loader(), loader(not IS_LOCAL)
for resumed in (second, other):
    resumed.load_state_dict(first.state_dict())
check(start + [id for batch in second for id in ids(batch)])
with pytest.raises(ValueError, match="same local_order"):
    next(iter(other))
print("every row came once")
dist.barrier()
dist.destroy_process_group()
