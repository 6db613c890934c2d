"""The loader's way to a GPU: against a stand-in for CUDA's streams, and any real one."""

import collections
import contextlib
import weakref

import pytest
import torch
from ramps import Calls
from torchvision.transforms import v2

import ferrow
from ferrow._loader import device

STEPS = [
    v2.RandomCrop(200),
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize([0.5, 0.4, 0.3], [0.2] * 3),
]


def image(index):
    generator = torch.Generator().manual_seed(index)
    return torch.randint(256, (3, 256, 256), dtype=torch.uint8, generator=generator), index


@pytest.fixture
def train():
    return ferrow.cached([image(it) for it in range(120)], transform=v2.Compose(STEPS))


class LateStream:
    """Runs each copy as late as CUDA may, and like CUDA does not keep its source alive."""

    def __init__(self):
        self.queue, self.done, self.sent, self.recorded = [], 0, [], weakref.WeakSet()

    def copy(self, source):
        target, block = (
            torch.zeros_like(source),
            torch.UntypedStorage.data_ptr(source.untyped_storage()),
        )
        alias = torch._C._construct_storage_from_data_pointer(
            block, source.device, source.untyped_storage().nbytes()
        )
        self.queue.append(
            (
                target,
                torch.empty(0, dtype=source.dtype).set_(alias, 0, source.shape, source.stride()),
            )
        )
        self.sent.append(source.dtype)
        return target

    def run_until(self, end):
        for target, source in self.queue[self.done : end]:
            target.copy_(source)
        self.done = max(self.done, end)

    def synchronize(self):
        self.run_until(len(self.queue))

    def record_event(self):
        return Event(self, len(self.queue))


class Event:
    def __init__(self, stream, position):
        self.stream, self.position = stream, position

    def query(self):
        return self.stream.done >= self.position

    def synchronize(self):
        self.stream.run_until(self.position)


class StepStream:
    def wait_event(self, event):
        event.synchronize()


@pytest.fixture
def side(monkeypatch):
    side, plain_to, blocks = LateStream(), torch.Tensor.to, []

    def to(tensor, target, non_blocking=False):
        if getattr(target, "type", None) != "cuda":
            return plain_to(tensor, target)
        return side.copy(tensor) if non_blocking else tensor

    def pinned(_, size):
        # A view keeps the memory from being freed, and does not count as a use of the block.
        blocks.append(torch.empty(size, dtype=torch.uint8))
        return blocks[-1].numpy()

    monkeypatch.setattr(device, "pinned", pinned)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: side)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: StepStream())
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda it: it)
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda it, _: side.recorded.add(it.untyped_storage())
    )
    return side


@pytest.mark.parametrize("channels_last", [False, True])
def test_late_copies_read_the_right_bytes_which_become_floats_afterwards(
    train, side, channels_last
):
    options = {"shuffle": True, "seed": 0, "num_workers": 1, "channels_last": channels_last}
    expected = list(ferrow.Loader(train, 8, **options))
    loader = ferrow.Loader(train, 8, device="cuda", **options)
    for step, (ours, theirs) in enumerate(zip(loader, expected, strict=True), 1):
        assert all(map(torch.equal, ours, theirs)) and ours[0].stride() == theirs[0].stride()
        assert ours[1].untyped_storage() in side.recorded
        assert loader.state_dict()["position"] == 8 * step
        assert len(side.queue) == 2 * min(step + 1, 15)
    assert set(side.sent) == {torch.uint8, torch.int64}


def test_the_batch_before_an_error_arrives_and_no_copy_is_left_running(side):
    rows = ferrow.cached(Calls(lambda it: 1 // (it - 19)), "rows", version=1)
    seen = []
    with pytest.raises(ZeroDivisionError, match="row 19"):
        seen.extend(ferrow.Loader(rows, 8, device="cuda", num_workers=0))
    assert len(seen) == 2
    next(iter(ferrow.Loader(rows, 8, device="cuda", num_workers=0)))
    assert side.done == len(side.queue) == 4


def test_any_other_device_gets_its_tensors(train):
    images, labels = next(iter(ferrow.Loader(train, 8, device="meta", num_workers=0)))
    assert images.is_meta and labels.is_meta and images.dtype == torch.float32
    rows = ferrow.cached([collections.UserDict(x=torch.ones(2))] * 4)
    assert next(iter(ferrow.Loader(rows, 4, device="meta", num_workers=0)))["x"].is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_gpu_gets_the_batches_of_the_cpu(train):
    expected = list(ferrow.Loader(train, 8, shuffle=True, seed=0))
    for ours, theirs in zip(
        ferrow.Loader(train, 8, True, seed=0, device="cuda"), expected, strict=True
    ):
        assert ours[0].is_cuda and all(
            torch.equal(a.cpu(), b) for a, b in zip(ours, theirs, strict=True)
        )
