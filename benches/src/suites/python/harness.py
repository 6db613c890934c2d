"""A script's side of the lines of JSON that it exchanges with the benchmark."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def hear() -> Any:
    """The settings, and after them whatever the benchmark tells next. `None` at the end."""
    return json.loads(sys.stdin.readline() or "null")


def tell(value: object) -> None:
    print(json.dumps(value), flush=True)


@contextmanager
def private_server() -> Iterator[None]:
    """Runs a cache server for this process and its children alone."""
    command = [sys.executable, "-m", "ferrow", "cache"]
    with tempfile.TemporaryDirectory(prefix="ferrow-") as directory:
        os.environ.pop("FERROW_SERVER", None)
        os.environ["FERROW_DIR"] = directory
        # The timeout ends it if this process is killed.
        subprocess.run([*command, "start", "--idle-timeout=2m"], check=True, capture_output=True)
        try:
            yield
        finally:
            subprocess.run([*command, "stop"], check=True, capture_output=True)
