"""Runs the manual's examples on generated data, and checks its links.

The blocks of a page run in order, and later ones may use what earlier ones made. Those in Rust are
doctests of `ferrow-trials`.
"""

import gzip
import json
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import datasets
import nibabel
import numpy as np
import pytest
import tokenizers
import torch
from manual import PAGES, ROOT, blocks, pages_with, prose, shell_script
from torch.utils.data import DataLoader
from torchvision.models import resnet18
from transformers import PreTrainedTokenizerFast

import ferrow

RUST = ("rust", "rust,standalone_crate", "rust,no_run")


@pytest.fixture
def workplace(photos, monkeypatch):
    """The working directory, with every file that an example reads."""
    images = np.random.default_rng(0).integers(0, 256, (100, 28, 28), np.uint8)
    monkeypatch.chdir(photos.parent)
    np.save("images.npy", images)
    np.savez("mnist.npz", x_train=images, y_train=np.arange(100), x_test=images[:10])
    idx = struct.pack(">4I", 0x803, *images.shape) + images.tobytes()
    Path("train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx))
    return photos.parent


@pytest.fixture
def recipes(workplace):
    """The files that only the recipes read."""
    for photo in workplace.rglob("*.jpg"):
        photo.with_suffix(".txt").write_text("1 2 8 9\n")
    Path("reviews.txt").write_text("".join(f"{'good ' * count}film\n" for count in range(40)))
    words = tokenizers.models.WordLevel({"[PAD]": 0, "good": 1, "film": 2}, "[PAD]")
    model = tokenizers.Tokenizer(words)
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=model, pad_token="[PAD]").save_pretrained("tokenizer")
    Path("scans").mkdir()
    for index in range(4):
        voxels = np.random.default_rng(index).random((7, 7, 7), np.float32)
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), f"scans/{index}.nii")
    torch.save(resnet18().state_dict(), "backbone.pt")


@pytest.fixture(scope="session")
def built():
    """The variables that tell `stand_ins.sh` where the debug build is."""
    # With examples the features are those of `cargo test`, so little is left to build.
    build = ["cargo", "build", "--quiet", "--locked", "--workspace", "--bins", "--examples"]
    build += ["--message-format=json-render-diagnostics"]
    reports = subprocess.check_output(build, cwd=ROOT, text=True).splitlines()
    files = [Path(it) for report in reports for it in json.loads(report).get("filenames", [])]
    (facade,) = (it for it in files if re.fullmatch(r"libferrow(-\w+)?\.rlib", it.name))
    folder = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug"
    return {"BUILT": str(folder), "FACADE": str(facade)}


def without_figures(output):
    """The lines, less what differs between runs: numbers, their units and the columns' widths."""
    figure = r"\b[\da-f]{32}\b|\d[\d.,]*( ([KMGT]iB|bytes|ms|s|min)\b)?"
    return [" ".join(re.sub(figure, "#", line).split()) for line in output.splitlines()]


@pytest.mark.parametrize("page", pages_with("sh"))
def test_the_shell_examples_succeed(page, workplace, built):
    script = Path(__file__).with_name("stand_ins.sh").read_text() + shell_script(page)
    # The examples' ports are free in these namespaces, and what they leave running ends with them.
    alone = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    alone += ["--map-root-user"] if os.geteuid() else []
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | built | {"PATH": path, "REPOSITORY": str(ROOT)}
    del environment["FERROW_IDLE_TIMEOUT"]  # The pages show the default.
    Path("page.sh").write_text(script)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    run = subprocess.run([*alone, "bash", "page.sh"], env=environment, timeout=600, **streams)
    output = run.stdout.decode(errors="replace")
    assert run.returncode == 0, output
    if page.startswith("docs/tutorials/"):
        printed = iter(without_figures(output))
        for line in without_figures("".join(block.code for block in blocks(page, "text"))):
            assert line in printed, f"{line!r} is missing or out of order in:\n{output}"


@pytest.mark.filterwarnings("error::ferrow.CacheWarning")
@pytest.mark.parametrize("page", pages_with("python"))
def test_the_python_examples_run_and_fill_their_caches(page, workplace, recipes, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", workplace / "hugging-face")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in (alone | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)
    notebook = {}
    for block in (it for it in blocks(page, "python") if not it.file):
        exec(compile("\n" * block.line + block.code, ROOT / page, "exec"), notebook)
        if (train := notebook.get("train")) is not None:
            loader = notebook.get("loader")
            is_current = getattr(loader, "dataset", None) is train
            (batch,) = loader if is_current else DataLoader(train, batch_size=12)
            images = batch["pixels"] if isinstance(batch, dict) else batch[0]
            assert images.shape[:2] == (len(train), 3) and images.shape[2] in (224, 256)
            assert len(getattr(train, "cache", None) or train.dataset.cache) >= len(train)
    for rows in (it for it in notebook.values() if isinstance(it, ferrow.CachedDataset)):
        assert len(list(rows)) == len(rows.cache)
    if "dist" in notebook:
        notebook["dist"].destroy_process_group()


@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_run_or_is_no_example(page):
    assert not re.search(r"```|~~~|\n\n {4}", prose(page)), "a block is unclosed, or indented"
    doctests = (ROOT / "crates/ferrow-trials/src/manual.rs").read_text()
    examples = {path.stem: path.read_text() for path in ROOT.glob("crates/*/examples/*.rs")}
    commands = "".join(block.code for block in blocks(page, "sh"))
    for block in blocks(page):
        kind, code, line = block
        where = f"{page}:{line}"
        is_run = block.file or kind in (*RUST, "python", "sh", "text")
        assert is_run, f"{where}: nothing runs {kind!r}"
        if kind in RUST:
            assert f'"{page}"' in doctests, f"{where}: add the page to manual.rs"
            assert "fn main" in code, f"{where}: it is not a whole program"
        if block.file:
            runner = f"{'cc' if kind == 'c' else kind} {block.file}"
            runner = "cargo build\n" if block.file == "src/main.rs" else runner
            assert runner in commands, f"{where}: the page's commands do not use this file"
        elif kind == "rust,no_run":
            run = [text for name, text in examples.items() if f"examples/{name}\n" in commands]
            assert code in run, f"{where}: it is not an example that the page's commands run"
        if kind == "text":
            is_code = re.search(
                r"^(\$|cargo|ferrow|pip|python|import|use|let|fn) (?!.*─)", code, re.M
            )
            assert not is_code, f"{where}: it looks like an example"


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent.joinpath(path).resolve() if path else ROOT / page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings]
            assert anchor in anchors, link


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"({page})" not in PAGES["README.md"]] == ["README.md"]
