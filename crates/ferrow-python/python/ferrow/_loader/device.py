"""Gets batches to a device. On CUDA, each is copied during the step before its own."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Generator, Iterator, MutableMapping
from typing import Any

import torch
from numpy.typing import NDArray

from ferrow._dataset.split import value_at, with_value

#: The host waits once so many copies are unfinished, since each holds a buffer.
_MOST_COPIES = 2


def pinned(device: torch.device, size: int) -> NDArray[Any]:
    # Or else this would set up the first GPU too.
    with torch.cuda.device(device):
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


def map_tensors(change: Callable[[Any], Any], batch: Any) -> Any:
    """`batch` with each tensor changed. An object that has a `to` of its own counts as one."""
    if callable(getattr(batch, "to", None)):
        return change(batch)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        fields = (it.name for it in dataclasses.fields(batch) if it.init)
        return dataclasses.replace(
            batch, **{it: map_tensors(change, getattr(batch, it)) for it in fields}
        )
    if isinstance(batch, MutableMapping):
        changed = copy.copy(batch)
        changed.update((key, map_tensors(change, it)) for key, it in batch.items())
        return changed
    if isinstance(batch, list | tuple):
        items = [map_tensors(change, it) for it in batch]
        return getattr(batch, "_make", type(batch))(items)
    return batch


def channels_last(batch: Any) -> Any:
    def change(it: Any) -> Any:
        is_images = isinstance(it, torch.Tensor) and it.ndim == 4
        return it.contiguous(memory_format=torch.channels_last) if is_images else it

    return map_tensors(change, batch)


def moved(batches: Iterator[Any], device: torch.device) -> Generator[Any, None, None]:
    if device.type != "cuda":
        return (map_tensors(lambda it: it.to(device), batch) for batch in batches)
    return _Copier(device).one_ahead(batches)


class _Copier:
    def __init__(self, device: torch.device) -> None:
        cuda: Any = torch.cuda
        self._cuda, self._device, self._stream = cuda, device, cuda.Stream(device)
        #: Each copy's event, and the batch that it reads, which is not overwritten while held.
        self._copies = deque[tuple[Any, Any]]()

    def one_ahead(self, batches: Iterator[Any]) -> Generator[Any, None, None]:
        ahead = deque[tuple[Any, Any]]()
        try:
            while True:
                try:
                    ahead.append(self._start(next(batches)))
                except Exception as end:
                    # The batch before an error is still due.
                    if ahead:
                        yield self._finish(*ahead.popleft())
                    if isinstance(end, StopIteration):
                        return
                    raise
                if len(ahead) > 1:
                    yield self._finish(*ahead.popleft())
        finally:
            self._stream.synchronize()
            self._copies.clear()

    def _start(self, batch: Any) -> tuple[Any, Any]:
        def start(it: Any) -> Any:
            if not _is_plain(it):
                return it
            # It is the same tensor if it is pinned already, and PyTorch guards any other.
            return it.pin_memory().to(self._device, non_blocking=True) if it.is_cpu else it

        with self._cuda.device(self._device), self._cuda.stream(self._stream):
            copied = map_tensors(start, batch)
            event = self._stream.record_event()
        self._copies.append((event, batch))
        while self._copies and (len(self._copies) > _MOST_COPIES or self._copies[0][0].query()):
            self._copies[0][0].synchronize()
            self._copies.popleft()
        return event, copied

    def _finish(self, event: Any, batch: Any) -> Any:
        stream = self._cuda.current_stream(self._device)
        stream.wait_event(event)

        def finish(it: Any) -> Any:
            it = it.to(self._device)
            if _is_plain(it):
                # Its memory is the side stream's, which must not use it again before the step has.
                it.record_stream(stream)
            return it

        return map_tensors(finish, batch)


def _is_plain(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def converted(batches: Iterator[Any], place: tuple[Any, ...], table: Any) -> Iterator[Any]:
    """With the bytes at `place` looked up in `table`, which has 256 values for each channel."""
    values = table.flatten()
    starts = torch.arange(0, len(values), 256, dtype=torch.int32, device=table.device)
    starts = starts.view(*table.shape[:-1], 1)

    def convert(batch: Any) -> Any:
        images = value_at(batch, place)
        if images.dtype != torch.uint8:
            return batch  # Python has made it, with all of the steps.
        indices = images + starts
        in_memory_order = indices.as_strided([indices.numel()], [1])
        looked_up = values.index_select(0, in_memory_order)
        return with_value(batch, place, looked_up.as_strided(indices.shape, indices.stride()))

    return map(convert, batches)
