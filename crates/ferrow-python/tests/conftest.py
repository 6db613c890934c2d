import os
import signal
import subprocess
import tempfile

import numpy as np
import pytest
from PIL import Image

from ferrow._command import program

# A shell starts a background job with SIGINT ignored, and the programs that tests start would
# inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def command(*arguments, check=True):
    """Runs the package's `ferrow` command."""
    line = [*program(), *arguments]
    return subprocess.run(line, capture_output=True, text=True, check=check, timeout=60)


@pytest.fixture(autouse=True)
def own_server(monkeypatch):
    """Gives each test a place for a server of its own, and stops whichever it started."""
    for name in [name for name in os.environ if name.startswith("FERROW_")]:
        monkeypatch.delenv(name)
    # Not under tmp_path: a socket's path is short.
    with tempfile.TemporaryDirectory(prefix="ferrow-") as directory:
        monkeypatch.setenv("FERROW_DIR", directory)
        monkeypatch.setenv("FERROW_IDLE_TIMEOUT", "2m")
        yield directory
        stop = ["cache", "stop", "--server", f"unix://{directory}/cache.sock"]
        if os.path.exists(f"{directory}/cache.sock"):
            command(*stop, check=False)


@pytest.fixture
def photos(tmp_path):
    for index in range(12):
        folder = tmp_path / "photos" / ("cat", "dog")[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(index).integers(0, 256, (20, 30, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.jpg")
    return tmp_path / "photos"
