"""Pillow's images."""

import numbers
from typing import Any

from ferrow._rows.parts import Parts, exactly


def image_parts(image: Any) -> Parts:
    pixels = image.tobytes()
    palette = image.palette and (image.palette.mode, bytes(image.getpalette(image.palette.mode)))
    return "PIL", (image.mode, image.size, palette, _plain(image.info)), pixels


def _plain(note: Any) -> object:
    """An image's `info`, without the classes of the plug-in that read it."""
    if isinstance(note, dict):
        return {_plain(key): _plain(value) for key, value in note.items()}
    if isinstance(note, list | tuple):
        return (list if isinstance(note, list) else tuple)(map(_plain, note))
    if isinstance(note, numbers.Real) and not isinstance(note, int):
        return float(note)
    if note is None or type(note) in (bool, int, bytes):
        return note
    return int(note) if isinstance(note, int) else "".join(str(note))


def image(details: Any, pixels: Any) -> object:
    from PIL import Image

    mode, size, palette, info = details
    made = Image.frombytes(exactly(mode, str), size, exactly(pixels, bytes, memoryview))
    if palette:
        made.putpalette(exactly(palette[1], bytes), exactly(palette[0], str))
    made.info = info
    return made
