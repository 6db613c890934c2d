"""State that no row reads changes nothing, and a cold start says why it is one."""

import argparse
import dataclasses
import json
import sys

import monai
import pydantic
import pytest
import tokenizers
import torch
import transformers
from conftest import command
from omegaconf import OmegaConf
from ramps import PROBES, Calls, Log, Ramps, firsts
from torch.utils.data import ConcatDataset, DataLoader, Subset

import ferrow

pytestmark = pytest.mark.filterwarnings("error::ferrow.CacheWarning")


@dataclasses.dataclass
class Config:
    size: int
    lr: float
    out: str


class Model(pydantic.BaseModel):
    size: int
    lr: float
    out: str


CONFIGS = [Config, Model, argparse.Namespace, dict, lambda **it: OmegaConf.create(it)]


class Sized(torch.utils.data.Dataset):
    def __init__(self, cfg):
        self.cfg = cfg
        self.folder = cfg["out"] if isinstance(cfg, dict) else cfg.out

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return size_of(self.cfg) if index == 13 else 0

    def save(self):
        return self.folder, vars(self.cfg)


def size_of(config):
    settings = config
    return settings["size"] if isinstance(settings, dict) else settings.size


class Step:
    def __init__(self, cfg):
        self.cfg = cfg

    def __call__(self, index):
        return size_of(self.cfg) if index == 13 else 0


HOLDERS = {
    "a data set": Sized,
    "within torch's": lambda cfg: Subset(ConcatDataset([Sized(cfg)]), range(40)),
    "a transform": lambda cfg: Calls(Step(cfg)),
    "a closure": lambda cfg: Calls(lambda index: size_of(cfg) if index == 13 else 0),
}


def run(dataset, **options):
    """Row 13 of a new run, and how many rows that found."""
    train = ferrow.cached(dataset, "train", **options)
    found = len(train.cache)
    return list(train)[13], found


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("config", CONFIGS)
def test_a_sweep_keeps_one_cache_until_what_rows_read_changes(config, hold, caplog):
    assert run(hold(config(size=32, lr=0.1, out="runs/1"))) == (32, 0)
    assert run(hold(config(size=32, lr=0.2, out="runs/2"))) == (32, 40)
    assert not caplog.text
    assert run(hold(config(size=64, lr=0.2, out="runs/3"))) == (64, 0)
    assert len(caplog.messages) == 1 and caplog.messages[0].endswith(".cfg.size: 32 -> 64")


@pytest.mark.parametrize("config", CONFIGS)
def test_after_wrapping_only_what_rows_read_moves_them(config):
    cfg = config(size=32, lr=0.1, out="")
    change = cfg.__setitem__ if config is dict else cfg.__setattr__
    train = ferrow.cached(Sized(cfg))
    cache = train.cache
    change("lr", 0.2)
    assert train[13] == 32 and train.cache is cache
    change("size", 64)
    assert train[13] == 64


@pytest.mark.parametrize(
    "read",
    [
        lambda cfg: str(cfg),
        lambda cfg: getattr(cfg, "l" + "r".lower()),
        lambda cfg: vars(cfg)["lr"],
        lambda cfg: cfg.__dict__.get("lr"),
        lambda cfg: dataclasses.astuple(cfg),
        lambda cfg: [it.lr for it in [cfg]],
        lambda cfg: "{0.lr}".format(cfg),  # noqa: UP030, UP032
        lambda cfg: (cfg or None).lr,
        lambda cfg: eval("cfg.lr"),
        eval("lambda cfg: cfg.lr"),
    ],
)
def test_a_rare_row_may_read_its_settings_in_any_way(read):
    for lr in (0.1, 0.2):
        cfg = Config(32, lr, "")
        dataset = Calls(lambda index, cfg=cfg: read(cfg) if index == 13 else cfg.size)
        assert run(dataset) == (read(cfg), 0)


@pytest.mark.parametrize("spelling", ["cfg.out", ' self.cfg["out"] ', "dataset.cfg.out"])
@pytest.mark.parametrize("config", CONFIGS)
def test_ignore_leaves_out_what_it_names_and_nothing_else(config, spelling):
    class Logs(Sized):
        def __getitem__(self, index):
            repr(self.cfg)
            return super().__getitem__(index)

    def job(**settings):
        return run(Logs(config(lr=0.1, **settings)), ignore=[spelling])

    assert [job(size=32, out="1"), job(size=32, out="2")] == [(32, 0), (32, 40)]
    assert job(size=64, out="2") == (64, 0)


def test_ignore_refuses_what_names_nothing():
    with pytest.raises(ValueError, match="one name in each entry"):
        ferrow.cached([1], ignore="cfg.a, cfg.b")


def test_a_tokenizer_that_is_shared_with_a_collator_keeps_one_cache():
    def job():
        words = tokenizers.models.WordLevel({"[PAD]": 0, "a": 1, "b": 2}, "[PAD]")
        model = tokenizers.Tokenizer(words)
        model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="[PAD]")
        train = ferrow.cached(Calls(lambda i: tokenizer("a b " * i, truncation=True, max_length=9)))
        cache, found = train.cache, len(train.cache)
        loader = DataLoader(train, 8, collate_fn=transformers.DataCollatorWithPadding(tokenizer))
        for _ in range(2):
            assert [batch["input_ids"].shape for batch in loader] == [(8, 9)] * 5
        assert train.cache is cache
        return found, cache.stats()["misses"]

    assert [job(), job()] == [(0, 40), (40, 40)]


def test_monais_loader_reseeds_its_workers_without_new_probes(tmp_path):
    log = Log(tmp_path)
    steps = monai.transforms.Compose([lambda it: log.add(it) or torch.full((1, 2), it), abs])
    train = ferrow.cached(monai.data.Dataset(range(40), steps))
    for _ in range(3):
        rows = torch.cat(list(monai.data.DataLoader(train, batch_size=8, num_workers=2)))
        assert rows[:, 0, 0].tolist() == list(range(40))
    assert log.take().total() == 40 + PROBES


def test_a_function_that_only_a_library_calls_counts(monkeypatch):
    import functools

    @functools.singledispatch
    def scaled(_):
        return 0

    for factor in (1, 2):
        scaled.register(int, lambda index, by=factor: by * (index == 13))
        assert run(Calls(scaled)) == (factor, 0)


def test_a_setting_of_a_library_counts(photos, monkeypatch, caplog):
    from PIL import ImageFile
    from torchvision.datasets import ImageFolder

    ferrow.cached(ImageFolder(photos))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    ferrow.cached(ImageFolder(photos))
    assert "PIL.ImageFile.LOAD_TRUNCATED_IMAGES: False -> True" in caplog.text


def test_explain_lists_every_difference_and_no_secret(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FERROW_SPILL_DIR", str(tmp_path / "spill"))

    def job(size, url, pin):
        cfg = {"size": size, "url": url, "pin": pin}
        train = ferrow.cached(
            Calls(lambda _: len(cfg.values()) + len((tmp_path / "row").read_text()))
        )
        list(train)
        return train.explain()

    (tmp_path / "row").write_text("a")
    assert "differs" not in job(32, "me:swordfish@host", 918273)
    (tmp_path / "row").write_text("b")
    text = job(64, "me:hunter2@host", 564738)
    for line in ("cfg.size: 32 -> 64", "cfg.url changed", "cfg.pin changed", "/row changed"):
        assert line in text
    command("cache", "stop")
    stored = b"".join(it.read_bytes() for it in (tmp_path / "spill").iterdir() if it.is_file())
    assert b"cfg.url" in stored
    for secret in ("swordfish", "hunter2", "918273", "564738"):
        assert secret not in text + caplog.text and secret.encode() not in stored


def test_the_list_shows_the_use_that_workers_made_of_a_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["jobs/train.py", "--password=hunter2"])
    train = ferrow.cached(Ramps(tmp_path))
    for _ in range(4):
        firsts(train, num_workers=2)
    (listed,) = json.loads(command("cache", "list", "--json").stdout)
    assert (listed["hits"], listed["misses"], listed["total_rows"]) == (120, 40, 40)
    assert listed["program"] == "train.py" and listed["time_saved_seconds"] > 0


@pytest.mark.parametrize("workers", [0, 2])
def test_warm_fills_the_cache_and_draws_nothing(workers, tmp_path, capsys):
    train = ferrow.cached(Ramps(tmp_path), transform=lambda _: 1 / 0)
    before = torch.get_rng_state()
    train.warm(num_workers=workers, batch_size=16)
    assert len(train.cache) == 40 and torch.equal(torch.get_rng_state(), before)
    assert "40/40 rows" in capsys.readouterr().err
    assert train.log.take().total() == 40 + PROBES
