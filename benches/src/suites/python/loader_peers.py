"""Runs epochs of FFCV, SPDL or DALI, each with all the cores and its files in memory."""

import random
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from harness import hear
from photos import BATCH, CORES, QUALITY, SIDE, files_in, photos, serve
from PIL import Image, ImageOps

Epoch = Callable[[], Iterable[int]]


def ffcv(work: str, scratch: Path, folders: list[str], rows: int) -> Epoch:
    from ffcv.fields import IntField, RGBImageField, decoders
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import RandomHorizontalFlip, ToTensor
    from ffcv.writer import DatasetWriter

    side = {"plain": SIDE, "crop": 256}.get(work)
    images = [np.array(ImageOps.fit(it, (side, side)) if side else it) for it in photos(folders)]
    field = RGBImageField(write_mode="raw" if side else "jpg", jpeg_quality=QUALITY)
    path = str(scratch / "rows.beton")
    writer = DatasetWriter(path, {"image": field, "label": IntField()}, num_workers=CORES)
    writer.from_indexed_dataset([(images[row % len(images)], row) for row in range(rows)])
    # It has no plain random crop. One that is resized to its own size is a copy.
    exact = {"scale": ((SIDE / 256) ** 2,) * 2, "ratio": (1, 1)} if work == "crop" else {}
    steps = [
        decoders.RandomResizedCropRGBImageDecoder((SIDE, SIDE), **exact),
        RandomHorizontalFlip(),
    ]
    steps = [decoders.SimpleRGBImageDecoder()] if work == "plain" else steps
    pipelines = {"image": [*steps, ToTensor()], "label": [decoders.IntDecoder(), ToTensor()]}
    loader = Loader(path, BATCH, num_workers=CORES, order=OrderOption.RANDOM, pipelines=pipelines)
    return lambda: (len(labels) for _, labels in loader)


def random_area(width: int, height: int) -> str:
    for _ in range(10):
        area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = round((area * ratio) ** 0.5), round((area / ratio) ** 0.5)
        if across <= width and down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return f"{across}:{down}:{left}:{top}"
    return f"{min(width, height)}:{min(width, height)}"


def spdl(_: str, scratch: Path, folders: list[str], rows: int) -> Epoch:
    from spdl import io
    from spdl.pipeline import PipelineBuilder

    paths = files_in(scratch, folders, rows)
    files = [(Path(path).read_bytes(), Image.open(path).size) for path in paths]

    def decode(file: bytes, size: tuple[int, int]) -> Any:
        flip = ",hflip" if random.random() < 0.5 else ""
        steps = f"crop={random_area(*size)},scale={SIDE}:{SIDE}:flags=bilinear{flip},format=rgb24"
        return io.decode_packets(io.demux_image(file), filter_desc=steps)

    def load(batch: list[tuple[bytes, tuple[int, int]]]) -> Any:
        return io.to_numpy(io.convert_frames([decode(*it) for it in batch]))

    def epoch() -> Iterator[int]:
        builder = PipelineBuilder().add_source(random.sample(files, rows)).aggregate(BATCH)
        pipeline = builder.pipe(load, concurrency=CORES).add_sink(3).build(num_threads=CORES)
        with pipeline.auto_stop():
            yield from map(len, pipeline.get_iterator(timeout=120))

    return epoch


def dali(_: str, scratch: Path, folders: list[str], rows: int) -> Epoch:
    from nvidia.dali import Pipeline, fn

    paths = files_in(scratch, folders, rows)
    # It never ends an epoch, so it would work ahead, untimed, between the turns.
    with Pipeline(
        BATCH, CORES, device_id=None, prefetch_queue_depth=1, exec_async=False, exec_pipelined=False
    ) as pipeline:
        files, labels = fn.readers.file(files=paths, random_shuffle=True)
        images = fn.decoders.image_random_crop(files, device="cpu", num_attempts=10)
        images = fn.resize(images, size=(SIDE, SIDE))
        pipeline.set_outputs(fn.flip(images, horizontal=fn.random.coin_flip()), labels)
    pipeline.build()
    return lambda: (len(pipeline.run()[0]) for _ in range(rows // BATCH))


def main() -> None:
    contender, folders, settings = hear()
    prepare = {"FFCV": ffcv, "SPDL": spdl, "DALI": dali}[contender]
    with tempfile.TemporaryDirectory() as scratch:
        with redirect_stdout(sys.stderr):
            epoch = prepare(settings["work"], Path(scratch), folders, settings["rows"])
        serve(epoch, settings["rows"], settings["seconds"])


if __name__ == "__main__":
    main()
