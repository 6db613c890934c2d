"""The loader's native augmentations, against torchvision's and Pillow's."""

import io
import itertools
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from ramps import Calls
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image, decode_jpeg, read_file
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

import ferrow

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BICUBIC = v1.InterpolationMode.BICUBIC
names = (f"rows-{it}" for it in itertools.count())

pytestmark = pytest.mark.filterwarnings("ignore:Palette images")


def noise(seed, height=45, width=70, channels=3):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


KINDS = {
    "tensor": lambda pixels: torch.from_numpy(pixels).permute(2, 0, 1),
    "Pillow": lambda pixels: Image.fromarray(pixels),
    "grey": lambda pixels: Image.fromarray(pixels[..., 0]),
    "array": lambda pixels: pixels,
}


def cached(images, steps):
    rows = [(image, index) for index, image in enumerate(images)]
    return ferrow.cached(rows, next(names), v2.Compose(steps), version=1)


def native(train, batch_size=None, **options):
    loader = ferrow.Loader(
        train, batch_size or len(train), **{"num_workers": 0, "seed": 0} | options
    )
    images = torch.cat([images for images, _ in loader])
    assert loader.stats()["python_batches"] == 0
    return images


def fixed_pipelines(T):
    """Each with how many levels it may be off."""
    flip, turn = T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1)
    yield [flip, T.CenterCrop((20, 33)), turn], 0
    yield [T.CenterCrop((50, 75)), T.RandomHorizontalFlip(0)], 0
    yield [T.CenterCrop((48, 31)), flip], 0
    for mode in ("constant", "edge", "reflect", "symmetric"):
        yield [flip, T.Pad([1, 2, 3, 4], 7, mode), turn], 0
        yield [T.RandomCrop((51, 74), [1, 2, 3, 4], padding_mode=mode), flip], 0
    yield [T.Resize(32), T.CenterCrop(24)], 1
    yield [T.Resize(40, max_size=50)], 1
    yield [T.Pad(3), flip, T.Resize((100, 31))], 1
    yield [T.CenterCrop(30), T.Resize((17, 64), antialias=False), flip], 1
    yield [T.RandomResizedCrop(24, (9, 9), (1, 1))], 1


@pytest.mark.filterwarnings("ignore:Anti-alias option")
@pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("kind", KINDS)
def test_pixels_are_torchvisions(T, kind):
    images = [KINDS[kind](noise(seed)) for seed in range(3)]
    bicubic = [([T.Resize((30, 90), BICUBIC)], 1)] if T is v2 or kind in ("Pillow", "grey") else []
    for number, (steps, levels) in enumerate([*fixed_pipelines(T), *bicubic]):
        steps = {"tensor": steps, "array": [v2.ToImage(), *steps]}.get(
            kind, [*steps, T.PILToTensor()]
        )
        train = cached(images, steps)
        ours = native(train, channels_last=number % 2 == 1)
        ((theirs, _),) = DataLoader(train, 3)
        assert (ours.shape, ours.dtype, type(ours)) == (theirs.shape, theirs.dtype, type(theirs))
        assert (ours.int() - theirs).abs().max() <= levels, steps
        formats = torch.contiguous_format, torch.channels_last
        assert ours.is_contiguous(memory_format=formats[number % 2])


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("kind", "steps"),
    [
        ("tensor", [v2.ToDtype(torch.float32, scale=True)]),
        ("tensor", [v2.ToDtype(torch.int64), v2.RandomHorizontalFlip(1)]),
        ("tensor", [v1.ConvertImageDtype(torch.float16), v1.Pad(2), v1.Normalize(MEAN, STD, True)]),
        ("Pillow", [v1.CenterCrop(9), v1.ToTensor(), v1.Normalize(MEAN, STD)]),
        ("grey", [v2.ToTensor(), v2.Normalize([0.5], [0.2]), v2.ToDtype(torch.bfloat16)]),
        ("array", [v2.ToImage(), v2.ToDtype(torch.float64, scale=True), v2.ToPureTensor()]),
    ],
)
def test_converted_values_are_exactly_torchvisions(kind, steps, channels_last):
    train = cached([KINDS[kind](noise(seed)) for seed in range(3)], steps)
    ours, ((theirs, _),) = native(train, channels_last=channels_last), DataLoader(train, 3)
    assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)


@pytest.mark.parametrize("shape", [(9, 40), (1, 9, 40), (5, 9, 40)])
def test_tensors_of_floats_are_cropped_and_flipped_too(shape):
    steps = [v2.RandomHorizontalFlip(1), v2.CenterCrop((12, 37))]
    train = cached([torch.rand(shape) for _ in range(3)], steps)
    ((theirs, _),) = DataLoader(train, 3)
    assert torch.equal(native(train), theirs) and torch.equal(
        native(train, channels_last=True), theirs
    )


def coordinates(height, width):
    """Each pixel holds its row and its column, from 1."""
    grid = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return (torch.stack(grid) + 1).to(torch.uint8)


def corners(images):
    """What tells the draws apart, with their correlations."""
    first, last = images[:, :, 0, 0].float(), images[:, :, -1, -1].float()
    sides = last - first
    return torch.cat([first, last, sides, sides.prod(1, True), sides[:, :1] - sides[:, 1:]], 1)


@pytest.mark.parametrize(
    "steps",
    [
        [v2.RandomCrop((3, 5)), v2.RandomHorizontalFlip(0.3), v2.RandomVerticalFlip()],
        [v1.RandomCrop((42, 62), padding=(3, 5))],
        [v2.RandomCrop((46, 64), pad_if_needed=True)],
        [v2.RandomResizedCrop(64)],
        [v1.RandomResizedCrop(64, (0.5, 1), (0.3, 0.9))],
    ],
)
def test_draws_have_torchvisions_distributions(steps):
    image, count = coordinates(40, 60), 3000
    train = ferrow.cached(Calls(lambda _: (image, 0), count), "grid", v2.Compose(steps), version=1)
    torch.manual_seed(0)
    ours, theirs = native(train), torch.stack([train.transform(image) for _ in range(count)])
    for a, b in zip(corners(ours).T, corners(theirs).T, strict=True):
        values = torch.cat([a, b]).unique()[:, None]
        distance = ((a <= values).float().mean(1) - (b <= values).float().mean(1)).abs().max()
        # Kolmogorov and Smirnov's bound, which chance exceeds once in 100,000.
        assert distance < 2.47 * (2 / count) ** 0.5


def test_draws_depend_on_the_seed_and_the_epoch_and_not_on_threads_ranks_or_misses():
    train = cached([coordinates(40, 60)] * 64, [v2.RandomResizedCrop(8), v2.RandomHorizontalFlip()])
    cold = native(train, 16, num_workers=2)
    assert torch.equal(native(train, 5, num_workers=3), cold) and len(cold.unique(dim=0)) == 64
    assert torch.equal(native(train, 7, rank=1, world_size=2), cold[1::2])
    assert not torch.equal(native(train, seed=1), cold)
    loader = ferrow.Loader(train, 64, seed=0)
    assert [torch.equal(next(iter(loader))[0], cold) for _ in range(2)] == [True, False]


def test_the_random_steps_of_a_data_sets_own_compose_are_native_too(photos):
    steps = [v1.Resize(16), v1.RandomHorizontalFlip(1), v1.ToTensor(), v1.Normalize(MEAN, STD)]
    folder = ImageFolder(photos, v1.Compose(steps))
    ((theirs, _),) = DataLoader(folder, 12)
    train = ferrow.cached(folder, transform=v2.RandomVerticalFlip(1))
    assert torch.equal(native(train, 5, num_workers=2), theirs.flip(-2))


def test_a_v2_transform_finds_the_image_of_a_dict():
    rows = [
        {"id": it, "image": Image.fromarray(noise(it)), "y": torch.tensor(it)} for it in range(3)
    ]
    train = ferrow.cached(rows, transform=v2.Compose([v2.CenterCrop(8), v2.ToImage()]))
    loader = ferrow.Loader(train, 3, num_workers=0)
    (ours,), (theirs,) = loader, DataLoader(train, 3)
    assert torch.equal(ours["image"], theirs["image"]) and not loader.stats()["python_batches"]


class Darker(v2.CenterCrop):
    def forward(self, image):
        return super().forward(image) // 2


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        (
            [v2.CenterCrop(8), v2.RandomInvert(1)],
            "RandomInvert (step 2 of transform) has no native",
        ),
        ([v2.ToDtype(torch.float32), v2.Resize(8)], "floats that were scaled"),
        ([Darker(8)], "Darker (step 1"),
        ([v2.Resize(8, v2.InterpolationMode.NEAREST)], "no native version for nearest"),
        ([v2.ToDtype(torch.float32), v2.Normalize(MEAN, STD), v2.Pad(1)], "after normalising"),
    ],
)
def test_any_other_step_runs_in_python_and_is_named_once(steps, said, caplog):
    train = cached([KINDS["tensor"](noise(seed)) for seed in range(3)], steps)
    loader, ((theirs, _),) = ferrow.Loader(train, 3, num_workers=0), DataLoader(train, 3)
    assert all(torch.equal(ours, theirs) for _ in range(2) for ours, _ in loader)
    assert len(caplog.messages) == 1 and said in caplog.text


def test_an_image_that_is_smaller_than_the_crop_gets_torchvisions_error():
    images = [KINDS["tensor"](noise(it, 45 if it != 2 else 7)) for it in range(4)]
    with pytest.raises(ValueError, match="row 2: Required crop size"):
        native(cached(images, [v2.RandomCrop(8)]))


def saved(mode="RGB", kind="JPEG", size=(131, 97), seed=0, **options):
    small = Image.fromarray(noise(seed, 30, 40, 4), "CMYK" if mode == "CMYK" else "RGBA")
    small.resize(size).convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def as_tensor(file):
    return torch.frombuffer(bytearray(file), dtype=torch.uint8)


def by_pillow(file):
    return functional.pil_to_tensor(Image.open(io.BytesIO(file)).convert("RGB"))


def ordinary_files():
    plain = saved()
    scan = plain.index(b"\xff\xda")
    yield from (saved(subsampling=it, progressive=p) for it in (0, 1, 2) for p in (False, True))
    yield from (saved("L"), saved("CMYK"), saved(keep_rgb=True), saved(restart_marker_blocks=3))
    yield from (saved(mode, "PNG") for mode in ("RGB", "RGBA", "L", "LA", "P", "1"))
    yield plain + b"a film follows \xff\xda"
    yield plain[:scan] + b"stray" + plain[scan:]


@pytest.mark.parametrize("decode", [decode_image, partial(decode_jpeg, mode="RGB")])
def test_any_crop_of_a_file_is_what_pillow_decodes(decode):
    files = list(ordinary_files()) * 20
    for size in ((97, 131), (40, 50), (1, 1), (16, 17)):
        crop = v2.RandomCrop(size)
        # The same seed gives the same draws.
        theirs = native(cached(list(map(by_pillow, files)), [crop]))
        ours = native(cached(list(map(as_tensor, files)), [decode, crop]))
        assert torch.equal(ours, theirs), {
            it % 18 for it in (ours != theirs).nonzero()[:, 0].tolist()
        }


def test_files_are_resized_within_one_level_and_grey_ones_stay_grey(photos):
    steps = v2.Compose([decode_image, v2.Resize(12), v2.CenterCrop(10)])
    train = ferrow.cached(ImageFolder(photos, loader=read_file), transform=steps)
    ((theirs, _),) = DataLoader(train, 12)
    assert (native(train).int() - theirs).abs().max() <= 1
    grey = cached([as_tensor(saved("L", seed=it)) for it in range(3)], [decode_jpeg])
    assert torch.equal(native(grey), next(iter(DataLoader(grey, 3)))[0])


@pytest.mark.parametrize("decode", [decode_image, partial(decode_jpeg, mode="RGB")])
def test_a_batch_with_a_file_that_is_not_decoded_natively_is_what_pillow_gives_too(decode):
    Image.fromarray(np.full((97, 131), 77, np.uint16)).save(deep := io.BytesIO(), "PNG")
    files = [saved(), saved("L"), saved(kind="WEBP"), deep.getvalue(), saved(kind="PNG")]
    train = cached(list(map(as_tensor, files)), [decode, v2.RandomVerticalFlip(1)])
    ((ours, _),) = ferrow.Loader(train, 5, num_workers=1)
    assert torch.equal(ours.flip(-2), torch.stack(list(map(by_pillow, files))))


def huge():
    file = saved()
    frame = file.index(b"\xff\xc0") + 5
    return file[:frame] + b"\xea\x60" * 2 + file[frame + 4 :]


def with_a_fatal_error_after_a_warning():
    file = saved(progressive=True)
    first, last = file.index(b"\xff\xda"), file.rindex(b"\xff\xda")
    return file[:first] + b"stray" + file[first : last + 5] + b"\x77" + file[last + 6 :]


@pytest.mark.parametrize("row", [0, 9])
@pytest.mark.parametrize(
    ("file", "said"),
    [
        (saved()[:-200], "cut short"),
        (saved(comment=saved(size=(8, 8)))[:-200], "cut short"),
        (saved()[:100], "JPEG file"),
        (with_a_fatal_error_after_a_warning(), "JPEG file is broken: Invalid component"),
        (saved(kind="PNG")[:-500], "PNG file is broken"),
        (huge(), "60000 x 60000 has more than the limit"),
        (b"<html>not found</html>", "cannot identify image"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_broken_file_is_an_error_that_names_its_row(file, said, row):
    files = [as_tensor(file if it == row else saved()) for it in range(12)]
    with pytest.raises((ValueError, OSError), match=f"^row {row}: .*{said}"):
        native(cached(files, [decode_image, v2.CenterCrop(8)]), 4)


def test_damaged_files_never_crash_the_decoder():
    draw, files = np.random.default_rng(0), list(ordinary_files())
    damaged = [as_tensor(files[it % len(files)]) for it in range(300)]
    for file in damaged:
        file[draw.integers(4, 700, 2)] = torch.from_numpy(draw.integers(0, 256, 2, np.uint8))
    steps = [partial(decode_image, mode="RGB"), v2.RandomResizedCrop(8)]
    train, refused = cached([as_tensor(files[0]), *damaged], steps), 0
    for row in range(1, len(train)):
        try:
            list(ferrow.Loader(torch.utils.data.Subset(train, [0, row]), 2, num_workers=0))
        except Exception as error:
            assert str(error).startswith(f"row {row}: ")
            refused += 1
    assert 50 < refused < 280
