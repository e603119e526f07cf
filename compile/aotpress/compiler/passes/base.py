"""What a pass is, and what it may ask while it runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from ...environment import Environment
from ...precision.attention.base import AttentionBackend
from .history import HALF_DTYPES, History

if TYPE_CHECKING:
    from ...kernels.attention.sparsity import Sparsity


@dataclass(frozen=True)
class PassContext:
    """What a graph is compiled for."""

    environment: Environment
    schemes: frozenset[str] = frozenset()
    """The names of the quantisation schemes that the module's weights are in."""
    has_lora: bool = False
    """Whether this is the form of the graph that takes LoRAs."""
    quantized_attention: tuple[int, ...] = ()
    """Among the module's calls of attention, those that run in `backend`."""
    backend: AttentionBackend | None = None
    sparse_attention: tuple[int, ...] = ()
    """Those among them that can skip tiles."""
    sparsity: Sparsity | None = None
    """The graph's inputs for those, while it is traced."""


class Pass:
    """A method `on_x` is offered each call of the torch function `x`, and returns its replacement or None.

    It may look up how its arguments were made. What it makes unnecessary is dropped as dead code.
    """

    version: ClassVar[int] = 1
    """Raise it when the pass gives faster graphs, so that `aotpress list` tells older packages from new."""
    uncounted: ClassVar[tuple[str, ...]] = ()
    """Functions whose replacement only prepares for a match, and so is not counted as one."""
    inductor_options: ClassVar[Mapping[str, Any]] = {}
    """For the graphs that it has matched in. A config's own come first."""

    def __init__(self, context: PassContext, history: History, dispatch: Callable[..., Any]) -> None:
        self.context = context
        self.history = history
        self.dispatch = dispatch
        """`dispatch("x", *args)` offers a step of this pass's own to the `on_x` methods of all passes."""

    @classmethod
    def applies(cls, context: PassContext) -> bool:
        return True

    @staticmethod
    def is_half_on_gpu(x: Tensor) -> bool:
        return x.is_cuda and x.dtype in HALF_DTYPES and not x.requires_grad


class GpuPass(Pass):
    @classmethod
    def applies(cls, context: PassContext) -> bool:
        return context.environment.device == "cuda"


class LayoutPass(Pass):
    """Its results may have other strides than eager's. It sets `_has_matched` once one has."""

    uncounted = ("view",)
    _has_matched = False

    def on_view(self, x: Tensor, *shape: Any) -> Tensor | None:
        """The model's code may count on a contiguous result."""
        return (
            x.reshape(*shape) if self._has_matched and shape and type(shape[0]) is not torch.dtype else None
        )


def same_sizes(shape: Sequence[int], other: Sequence[int]) -> bool:
    """For every size that the graph may meet. A plain comparison would make a dynamic one static."""
    # Imported late: sympy takes a second, and `aotpress list` reads only the passes' versions.
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    return statically_known_true(sym_eq(tuple(shape), tuple(other)))


def realized(x: Tensor) -> Tensor:
    """Inductor writes this to memory once. It would compute `x` again for each use."""
    return x.as_strided(x.shape, x.stride())
