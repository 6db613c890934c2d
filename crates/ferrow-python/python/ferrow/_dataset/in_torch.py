"""A module of its own, since importing `ferrow` must not import PyTorch."""

from typing import Any

from torch.utils.data import Dataset

from ferrow._dataset import wrapper


class CachedDataset(wrapper.CachedDataset, Dataset[Any]):
    """What `cached` makes in a program that has imported PyTorch."""
