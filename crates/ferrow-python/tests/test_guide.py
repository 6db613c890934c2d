"""Runs the code in docs/pytorch.md."""

import re
from pathlib import Path

import datasets
import pytest
from torch.utils.data import DataLoader

GUIDE = (Path(__file__).parents[3] / "docs" / "pytorch.md").read_text()


@pytest.mark.filterwarnings("error::ferrow.CacheWarning")
def test_each_recipe_gives_batches_of_images_and_fills_its_cache(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hugging-face")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in (alone | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)
    notebook = {"root": str(photos)}
    recipes = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
    assert recipes
    for recipe in recipes:
        exec(recipe, notebook)
        train = notebook["train"]
        (batch,) = notebook.pop("loader", None) or DataLoader(train, batch_size=12)
        images = batch["pixels"] if isinstance(batch, dict) else batch[0]
        assert images.shape[:2] == (len(train), 3) and images.shape[2] in (224, 256)
        assert len(getattr(train, "cache", None) or train.dataset.cache) >= len(train)
    notebook["dist"].destroy_process_group()
