"""Tensors with the sizes, strides, dtype and device of others, and next to no memory.

Tracing and export need no more than that. A float placeholder is NaN, so that computing with one shows.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, TypedStorage, UntypedStorage


class Placeholders:
    """All that it makes on one device overlap in one buffer. Each has a storage of its own."""

    def __init__(self, like: Iterable[Tensor] = ()) -> None:
        """With the tensors that are to come, the buffer does not have to grow."""
        self._buffers: dict[torch.device, UntypedStorage] = {}
        for tensor in sorted(like, key=lambda each: -each.nbytes):
            self.storage(tensor.nbytes, tensor.device)

    def storage(self, size: int, device: torch.device) -> UntypedStorage:
        if device not in self._buffers or self._buffers[device].nbytes() < size:
            buffer = torch.full((max(size, 1),), 0xFF, dtype=torch.uint8, device=device)
            self._buffers[device] = buffer.untyped_storage()
        found: UntypedStorage = self._buffers[device][:size]
        return found

    def like(self, tensor: Tensor, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
        """It is dense, as a clone would be."""
        with torch.inference_mode(False):  # or it could not be traced
            if memory_format is torch.preserve_format:
                layout = torch.empty_like(tensor, device="meta")
            else:
                layout = torch.empty(tensor.shape, device="meta", memory_format=memory_format)
            storage = self.storage(tensor.nbytes, tensor.device)
            empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            return empty.set_(storage, 0, layout.shape, layout.stride())


def dumps(value: object) -> bytes:
    """A pickle without the values of the tensors."""
    sizes: list[tuple[int, torch.device]] = []
    indices: dict[int, int] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, each: Any) -> tuple[int, torch.dtype] | None:
            if not isinstance(each, TypedStorage | UntypedStorage):
                return None
            storage, dtype = getattr(each, "_untyped_storage", each), getattr(each, "dtype", torch.uint8)
            if (index := indices.setdefault(storage._cdata, len(sizes))) == len(sizes):
                sizes.append((storage.nbytes(), storage.device))
            return index, dtype

    Pickler(file := io.BytesIO()).dump(value)
    return pickle.dumps((sizes, file.getvalue()))


def loads(data: bytes) -> Any:
    """With placeholders for the tensors."""
    sizes, pickled = pickle.loads(data)
    placeholders = Placeholders()
    largest_first = sorted(enumerate(sizes), key=lambda each: -each[1][0])
    storages = {index: placeholders.storage(*each) for index, each in largest_first}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, saved: tuple[int, torch.dtype]) -> TypedStorage:
            return TypedStorage(wrap_storage=storages[saved[0]], dtype=saved[1], _internal=True)

    return Unpickler(io.BytesIO(pickled)).load()
