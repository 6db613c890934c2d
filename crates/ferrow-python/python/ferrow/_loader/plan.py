"""Decides from a few rows whether native threads can make an epoch's batches."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ferrow._dataset.probes import probe_ids
from ferrow._dataset.split import value_at
from ferrow._loader.recognise import Augmentation, NotNative, place_of_image, steps_of
from ferrow._loader.source import Source, Stored
from ferrow._native import CacheError, PackedRow, Ring, UnsupportedRow


def start_ring(
    source: Source,
    stored: Stored,
    start: Callable[[PackedRow, Augmentation | None], Ring],
    *,
    channels_last: bool,
) -> Ring:
    """Calls `start` with the first sample that it accepts. Raises `NotNative`."""
    if getattr(source.rows, "row_transform", None) is not None:
        raise NotNative("the data set has a row_transform")
    cause = ""
    for sample in _samples(source):
        try:
            image = _augmentation(source, stored, sample, channels_last=channels_last)
            return start(PackedRow(sample), image)
        except (NotNative, UnsupportedRow, CacheError) as refusal:
            cause = cause or str(refusal)
    raise NotNative(cause or "none of the rows that were tried can be read")


def _samples(source: Source) -> Iterator[Any]:
    for position in probe_ids(source.length):
        try:
            yield source.sample(position)
        except Exception:
            # It is raised again when the row is due.
            continue


def _augmentation(
    source: Source, stored: Stored, sample: Any, *, channels_last: bool
) -> Augmentation | None:
    transform = getattr(source.rows, "transform", None)
    row, calls = sample if stored.split else (sample, [])
    steps, places = [], set()
    if stored.split and calls:
        (number, has_several, (place, *_)), *others = calls
        if has_several or others:
            raise NotNative("the data set's random steps work on several parts of a row")
        steps += steps_of(*stored.split.tails[number])
        places.add(place)
    if later := steps_of(transform, "transform"):
        steps += later
        places.add(place_of_image(row, transform))
    if len(places) > 1:
        raise NotNative("the transform and the data set's random steps work on different parts")

    def follow(place: tuple[Any, ...]) -> Augmentation:
        def images() -> Iterator[Any]:
            yield value_at(row, place)
            for other in _samples(source):
                with suppress(LookupError, TypeError):
                    yield value_at(other[0] if stored.split else other, place)

        image = Augmentation(place, images)
        for step, label in steps:
            image.add(step, label)
        image.finish(channels_last=channels_last)
        return image

    if steps:
        return follow(places.pop())
    with suppress(NotNative):
        return follow(place_of_image(row, None)) if channels_last else None
    return None
