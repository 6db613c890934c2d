"""The photographs that all loaders are given, and how their epochs are timed."""

import io
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from harness import hear, tell
from PIL import Image

BATCH, SIDE, QUALITY = 256, 224, 90
CORES = len(os.sched_getaffinity(0))
#: Smaller pictures are icons. Larger ones are shrunk to ImageNet's usual size, as FFCV advises.
_LEAST_SIDE, _MOST_SIDE, _MOST_PHOTOS = 200, 500, 1024


def photos(folders: list[str]) -> Iterator[Image.Image]:
    files = sorted(path for folder in folders for path in Path(folder).rglob("*.[jJ][pP]*[gG]"))
    for image in map(Image.open, files[:_MOST_PHOTOS]):
        if min(image.size) >= _LEAST_SIDE:
            photo = image.convert("RGB")
            photo.thumbnail((_MOST_SIDE, _MOST_SIDE))
            yield photo


def jpeg(photo: Image.Image) -> bytes:
    """As FFCV's writer encodes it, so that all decode the same."""
    photo.save(file := io.BytesIO(), "JPEG", quality=QUALITY)
    return file.getvalue()


def files_in(scratch: Path, folders: list[str], rows: int) -> list[str]:
    """The photographs again and again, in a folder for `ImageFolder`."""
    (scratch / "all").mkdir()
    encoded = list(map(jpeg, photos(folders)))
    paths = [scratch / "all" / f"{row:06}.jpg" for row in range(rows)]
    for row, path in enumerate(paths):
        path.write_bytes(encoded[row % len(encoded)])
    return list(map(str, paths))


def serve(epoch: Callable[[], Iterable[int]], rows: int, seconds: float) -> None:
    """Answers each request with rows a second. `epoch` gives the size of each of its batches."""
    for _ in range(2):
        assert rows - BATCH < sum(epoch()) <= rows, "an epoch has other rows"
    tell("ready")
    while hear():
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            count += sum(epoch())
        tell(count / (time.perf_counter() - start))
