"""Turns torchvision's transforms into steps that native threads can run.

Only torchvision's own classes count, since a subclass may do anything. The steps that change values
are run here on each of the 256 bytes, which gives a table that is exactly what they would compute.
"""

import io
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ferrow._dataset.transforms import has_target
from ferrow._inputs.parts import is_a

Place = tuple[Any, ...]
_V1, _V2 = "torchvision.transforms", "torchvision.transforms.v2"
_PILLOW_CHANNELS = {"L": 1, "RGB": 3}


class NotNative(Exception):
    """Its text says what keeps the rows off the fast path."""


def steps_of(transform: Any, owner: str, first: int = 1) -> list[tuple[Any, str]]:
    """Each step of `transform`, with the words that point to it. Raises at an unknown one."""
    steps = []
    for number, step in enumerate(_flattened(transform), first):
        steps.append((step, label := f"{_label(step)} (step {number} of {owner})"))
        if _class_of(step) not in _METHODS and _decoder_options(step) is None:
            raise NotNative(f"{label} has no native version")
    return steps


def _flattened(step: Any) -> Iterator[Any]:
    name = _class_of(step)
    if name == "Compose" or _is(type(step), "torch.nn", "Sequential"):
        for inner in step.transforms if name else step:
            yield from _flattened(inner)
    elif name == "Lambda" and _decoder_options(step.lambd) is not None:
        yield step.lambd
    elif step is not None and name != "Identity" and not _is(type(step), "torch.nn", "Identity"):
        yield step


def _is(value: object, module: str, name: str) -> bool:
    return value is getattr(sys.modules.get(module), name, NotImplemented)


def _class_of(step: object) -> str | None:
    name = type(step).__name__
    return name if _is(type(step), _V1, name) or _is(type(step), _V2, name) else None


def _label(step: Any) -> str:
    step = step.func if isinstance(step, partial) else step
    return str(getattr(step, "__name__", type(step).__name__))


def _decoder_options(step: Any) -> dict[str, Any] | None:
    is_partial = type(step) is partial and not step.args
    function, options = (step.func, step.keywords) if is_partial else (step, {})
    is_decoder = any(_is(function, "torchvision.io", it) for it in ("decode_image", "decode_jpeg"))
    return options if is_decoder else None


def place_of_image(row: Any, transform: Any) -> Place:
    """What `transform` works on, by the rules of `_dataset/transforms.py` and of torchvision."""
    is_v2 = all(is_a(it, _V2, "Transform") for it in [transform, *_flattened(transform)] if it)
    if isinstance(row, tuple | list):
        if is_a(transform, _V2, "Transform") and has_target(row[1:]):
            raise NotNative("the rows have boxes, masks or key points to move with the image")
        return (0,)
    if type(row) is not dict:
        return ()
    keys = [key for key, it in row.items() if not isinstance(it, int | float | str | np.generic)]
    # Of the plain tensors, v2 changes only the first.
    keys[1:] = [
        it for it in keys[1:] if not (is_a(row[it], "torch", "Tensor") and row[it].ndim < 2)
    ]
    if len(keys) != 1 or not is_v2:
        raise NotNative("the transform gets a dict, and it is not plain which entry it changes")
    return (keys[0],)


class Augmentation:
    """Follows a sample image through the steps. `src/loader/recipe.rs` reads the attributes."""

    def __init__(self, place: Place, images: Callable[[], Iterator[Any]]) -> None:
        self.place, self._images = place, images
        self.steps: list[tuple[str, Sequence[float], str]] = []
        self.is_file = self.channels_last = False
        self.fill = 0
        self.table: Any = None
        #: The steps for a batch that Python makes, if they start with decoding a file.
        self.in_python: list[Any] = []
        self._is_padded = False
        image = next(images())
        self._is_bytes = str(getattr(image, "dtype", "uint8")).endswith("uint8")
        self.channels: tuple[int, ...]
        if is_a(image, "PIL.Image", "Image") and image.mode in _PILLOW_CHANNELS:
            self._kind, self.channels = "Pillow image", (_PILLOW_CHANNELS[image.mode],)
        elif type(image) is np.ndarray and image.ndim in (2, 3):
            self._kind, self.channels = "NumPy array", image.shape[2:] or (1,)
        elif is_a(image, "torch", "Tensor") and image.ndim in (2, 3) and not has_target(image):
            self._kind, self.channels = "tensor", tuple(image.shape[:-2])
        elif isinstance(image, bytes) or (self._is_bytes and getattr(image, "ndim", 0) == 1):
            self._kind, self.channels = "file", ()
        else:
            raise NotNative("the transform gets no grey or RGB image, and no tensor of one")
        self._is_interleaved = self._kind != "tensor"

    def add(self, step: Any, label: str) -> None:
        try:
            if (options := _decoder_options(step)) is not None:
                return self._decode(options)
            _METHODS[type(step).__name__](self, step)
            self.in_python += [step] if self.in_python else []
        except NotNative as cause:
            raise NotNative(f"{label} {cause}") from None

    def finish(self, *, channels_last: bool) -> None:
        if self._kind != "tensor":
            raise NotNative(f"the transform leaves a {self._kind}, and not a tensor")
        self.channels_last = channels_last and bool(self.channels)

    def _expect(self, *kinds: str) -> None:
        if self._kind not in kinds:
            raise NotNative(f"has no native version for a {self._kind}")

    def _decode(self, options: dict[str, Any]) -> None:
        self._expect("file")
        mode = options.get("mode", "unchanged")
        mode = str(getattr(mode, "name", mode)).lower()
        if options.get("apply_exif_orientation") or str(options.get("device", "cpu")) != "cpu":
            raise NotNative("has no native version with these options")
        target = {"gray": "L"}.get(mode)
        if mode == "unchanged":
            # A mix is what users mean to be RGB, where a DataLoader could not stack it.
            modes = set(filter(None, map(_mode_of_file, self._images())))
            mode = modes.pop() if len(modes) == 1 else "rgb"
        if mode not in ("gray", "l", "rgb"):
            raise NotNative(f"has no native version for images of mode {mode.upper()}")
        self.in_python = [partial(_decode_with_pillow, mode="RGB" if mode == "rgb" else target)]
        self._kind, self.is_file, self.channels = "tensor", True, (3 if mode == "rgb" else 1,)

    def _to_tensor(self, step: Any) -> None:
        name, is_v2 = _class_of(step), is_a(step, _V2, "Transform")
        converts = ["Pillow image"] + ([] if name == "PILToTensor" else ["NumPy array"])
        self._expect(*converts, *(["tensor"] if is_v2 else []))
        is_scaled = name == "ToTensor" and self._kind != "tensor" and self._is_bytes
        if name == "ToImage" and not self.channels:
            self.channels = (1,)
            self.table = None if self.table is None else self.table[None]
        self._kind = "tensor"
        if is_scaled:
            self._change_values(lambda it: it.to(sys.modules["torch"].get_default_dtype()).div(255))

    def _keep(self, _: Any) -> None:
        self._expect("tensor")

    def _change_values(self, step: Any) -> None:
        self._expect("tensor")
        if not self._is_bytes:
            raise NotNative("has a native version only for images that are cached as bytes")
        if isinstance(getattr(step, "dtype", None), dict):
            raise NotNative("has no native version with a type for each kind of tensor")
        torch = sys.modules["torch"]
        ramp = torch.arange(256, dtype=torch.uint8, device="cpu").repeat(*self.channels, 1, 1)
        try:
            self.table = step(ramp if self.table is None else self.table).contiguous()
        except Exception as error:
            raise NotNative(f"fails: {error}") from None
        if self.table.shape != ramp.shape or self.table.element_size() > 8:
            raise NotNative("changes the number of channels")
        if self.table.dtype == torch.uint8 and torch.equal(self.table, ramp):
            self.table = None

    def _move(self, name: str, numbers: Sequence[float], mode: str = "") -> None:
        self._expect("tensor", "Pillow image")
        if min(numbers) < 0:
            raise NotNative("has no native version for negative sizes")
        self.steps.append((name, list(numbers), mode))

    def _flip(self, step: Any) -> None:
        is_across = _class_of(step) == "RandomHorizontalFlip"
        self._move("horizontal flip" if is_across else "vertical flip", [step.p])

    def _center_crop(self, step: Any) -> None:
        self._use_fill(0)
        self._move("center crop", step.size)

    def _random_crop(self, step: Any) -> None:
        sides = np.ravel(step.padding or []).tolist()
        if len(sides) == 4 and is_a(step, _V2, "Transform"):
            sides = [sides[at] for at in (0, 2, 1, 3)]
        self._pad(step, sides)
        if step.pad_if_needed:
            if sides and step.padding_mode in ("reflect", "symmetric"):
                raise NotNative("has no native version that mirrors twice")
            self._use_fill(step.fill if step.padding_mode == "constant" else None)
            self._move("pad if needed", step.size, step.padding_mode)
        self._move("random crop", step.size)

    def _pad(self, step: Any, sides: list[int] | None = None) -> None:
        if sides := np.ravel(step.padding).tolist() if sides is None else sides:
            self._use_fill((step.fill or 0) if step.padding_mode == "constant" else None)
            self._move("pad", (sides * 4)[:4], step.padding_mode)

    def _use_fill(self, fill: Any) -> None:
        """Padding is done in bytes, and all of it with the same."""
        if fill is None:
            return
        is_byte = isinstance(fill, int | float) and fill in range(256 if self._is_bytes else 1)
        is_kept = self.table is None or (
            is_byte and bool((self.table[..., int(fill)] == fill).all())
        )
        if not (is_byte and is_kept) or (self._is_padded and fill != self.fill):
            raise NotNative("has no native version with this fill, or after normalising")
        self._is_padded, self.fill = True, int(fill)

    def _random_resized_crop(self, step: Any) -> None:
        if not (0 < step.ratio[0] <= step.ratio[1] and step.scale[0] <= step.scale[1]):
            raise NotNative("has its bounds in the wrong order")
        self._move("random area", [*step.scale, *step.ratio])
        self._resize(step)

    def _resize(self, step: Any) -> None:
        mode = str(getattr(step.interpolation, "value", step.interpolation))
        is_pillow = self._kind == "Pillow image"
        # Bicubic weights overshoot, and only bytes are clamped between the two passes.
        is_in_bytes = is_pillow or (self.table is None and is_a(step, _V2, "Transform"))
        if not (is_pillow or step.antialias):
            mode = "aliased" if mode == "bilinear" else f"{mode} without antialiasing"
        if mode not in ("bilinear", "aliased") and not (mode == "bicubic" and is_in_bytes):
            raise NotNative(f"has no native version for {mode} here")
        # Rounding to bytes would show where the values are counts, and were not scaled.
        is_fine = self.table is None or (self.table.is_floating_point() and self.table.max() < 255)
        if not (self._is_bytes and is_fine) or (
            self._is_interleaved and self.channels[0] not in (1, 3)
        ):
            raise NotNative(
                "has a native version only for bytes, or for floats that were scaled from them"
            )
        size, most = np.ravel(step.size or []).tolist(), getattr(step, "max_size", None)
        if len(size) == 2 and most is None:
            self._move("resize", size, mode)
        elif len(size) == 1 and (most is None or most > size[0]):
            self._move("resize shorter", [size[0], most or math.inf], mode)
        else:
            raise NotNative("has no native version with these sizes")


_METHODS: dict[str, Callable[[Augmentation, Any], None]] = {
    "CenterCrop": Augmentation._center_crop,
    "ConvertImageDtype": Augmentation._change_values,
    "Normalize": Augmentation._change_values,
    "Pad": Augmentation._pad,
    "PILToTensor": Augmentation._to_tensor,
    "RandomCrop": Augmentation._random_crop,
    "RandomHorizontalFlip": Augmentation._flip,
    "RandomResizedCrop": Augmentation._random_resized_crop,
    "RandomVerticalFlip": Augmentation._flip,
    "Resize": Augmentation._resize,
    "ToDtype": Augmentation._change_values,
    "ToImage": Augmentation._to_tensor,
    "ToPureTensor": Augmentation._keep,
    "ToTensor": Augmentation._to_tensor,
}


def _decode_with_pillow(file: Any, mode: str | None) -> Any:
    from PIL import Image
    from torchvision.transforms.functional import pil_to_tensor

    image = Image.open(io.BytesIO(np.asarray(file).tobytes()))
    return pil_to_tensor(image.convert(mode) if mode else image)


def _mode_of_file(file: Any) -> str | None:
    from PIL import Image

    with suppress(Exception):
        return Image.open(io.BytesIO(np.asarray(file).tobytes())).mode.lower()
    return None
