"""Rotary embeddings, in forms that Inductor can fuse with their neighbours."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .base import Pass
from .history import History


class ComplexRotary(Pass):
    """A multiplication by complex frequencies becomes real arithmetic. Inductor fuses no complex op."""

    uncounted = ("view_as_real", "unsqueeze")

    def on_view_as_real(self, x: Tensor) -> Tensor | None:
        origin = self.history.origin(x, "view_as_complex")
        return origin.args[0] if origin else None

    def on_unsqueeze(self, x: Tensor, dim: int) -> Tensor | None:
        return self._complex(self._real(x).unsqueeze(dim - (dim < 0))) if x.is_complex() else None

    def on_mul(self, x: Any, other: Any) -> Tensor | None:
        if not self.history.origin(x, "view_as_complex") or getattr(other, "dtype", None) != x.dtype:
            return None
        pairs, freqs = self._real(x), self._real(other)
        rotated = pairs * freqs[..., :1] + _rotate_half(pairs) * freqs[..., 1:]
        self.history.record(rotated, "rotation", (pairs, freqs))
        return self._complex(rotated)

    def _real(self, x: Tensor) -> Tensor:
        known = self.on_view_as_real(x)
        return torch.view_as_real(x.resolve_conj()) if known is None else known

    def _complex(self, pairs: Tensor) -> Tensor:
        self.history.record(view := torch.view_as_complex(pairs), "view_as_complex", (pairs,))
        return view


class RotaryFlip(Pass):
    """`stack([-imaginary, real], -1)` becomes a flip and a sign. Inductor fuses little across a `stack`."""

    def on_stack(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
        pairs = turned_pairs(self.history, tensors, dim)
        return None if pairs is None else _rotate_half(pairs)


def turned_pairs(history: History, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    """The pairs (a, b), if `stack(tensors, dim)` makes (-b, a) of them."""
    negation = history.origin(tensors[0], "neg") if len(tensors) == 2 and dim == -1 else None
    return unbound_pairs(tensors[1], negation.args[0], history) if negation else None


def unbound_pairs(real: Any, imaginary: Any, history: History) -> Tensor | None:
    """The tensor whose `unbind(-1)` gave these two."""
    first, second = (history.origin(each, "unbind") for each in (real, imaginary))
    if not (first and second and first.args is second.args and (first.index, second.index) == (0, 1)):
        return None
    pairs, *dims = first.args
    return pairs if dims == [-1] and pairs.shape[-1] == 2 else None


def _rotate_half(pairs: Tensor) -> Tensor:
    """(a, b) to (-b, a), along the last dim."""
    return pairs.flip(-1) * torch.arange(-1, 2, 2, device=pairs.device)
