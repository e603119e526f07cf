"""The axes of a signature as symbols, and what a trace has assumed about them."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._guards import SLoc
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from ...format.signature import TensorSpec, evaluate, is_size_expression

Detached = tuple[sympy.Expr, int | None]
"""A size without its trace: its expression, and its value at the trace's sizes."""


class _ShapeEnv(ShapeEnv):  # type: ignore[misc, unused-ignore]
    """It does not look for the line behind each guard, for which it would import all of export."""

    def _get_user_frame(self) -> None:
        return None

    def _get_stack_summary(self, *_: Any, **__: Any) -> tuple[SLoc, str]:
        return SLoc("", None), ""


class Sizes:
    """Branches are taken as for `sizes`. A size of 1 stays a number, since it broadcasts as no other does."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.shape_env = _ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self._sizes = sizes
        self._values: dict[str, Any] = dict(sizes)
        self._names: dict[sympy.Expr, sympy.Symbol] = {}
        for axis in sorted(axis for axis, size in sizes.items() if size > 1):
            symbol = self.shape_env.create_symbol(sizes[axis], ConstantSource(axis), DimDynamic.DYNAMIC)
            self._values[axis] = self.shape_env.create_symintnode(symbol, hint=sizes[axis])
            self._names[symbol] = sympy.Symbol(axis, integer=True, positive=True)

    def shape(self, spec: TensorSpec) -> list[Any]:
        return [torch.sym_int(evaluate(str(size), self._values)) for size in spec.shape]

    def of(self, axis: str) -> Any:
        return self._values[axis]

    def expression(self, size: int | torch.SymInt) -> str | None:
        """In terms of the axes. None if it depends on a tensor's values."""
        if isinstance(size, int):
            return str(size)
        text = str(written(self.shape_env.replace(size.node.expr).xreplace(self._names)))
        return text if is_size_expression(text, self._sizes) else None

    def spelt(self, size: torch.SymInt | torch.SymFloat | torch.SymBool) -> str:
        return str(self.shape_env.replace(size.node.expr).xreplace(self._names))

    @property
    def depend_on_values(self) -> bool:
        """Whether an operation has given a size that only a tensor's values tell."""
        return len(self.shape_env.var_to_range) > len(self._names)

    def state(self) -> Hashable:
        """Traces in which this is equal spell a size alike, and take the same branches."""
        return frozenset(self._sizes.items()), tuple(guard.expr for guard in self.shape_env.guards)

    def detached(self, size: int | torch.SymInt) -> Detached:
        return (sympy.Integer(size), size) if isinstance(size, int) else (size.node.expr, size.node.hint)

    def attached(self, size: Detached) -> Any:
        return self.shape_env.create_symintnode(size[0], hint=size[1])

    def assuming_nothing(self) -> AbstractContextManager[None]:
        """For choices that torch makes by size, and that give one result either way."""
        suppressed: AbstractContextManager[None] = self.shape_env.suppress_guards()
        return suppressed

    def conditions(self) -> tuple[str, ...]:
        """At any sizes that satisfy these, the code takes the path that it took."""
        return tuple(dict.fromkeys(self._conditions()))

    def _conditions(self) -> Iterator[str]:
        yield from (f"{axis} == {size}" for axis, size in self._sizes.items() if size <= 1)
        for guard in self.shape_env.guards:
            yield from spelt_out(guard.expr.xreplace(self._names), self._sizes)


def spelt_out(condition: sympy.Basic, sizes: Mapping[str, int]) -> list[str]:
    """A condition that a manifest cannot hold becomes these very `sizes`, at which it is true."""
    if is_size_expression(text := str(written(condition)), sizes):
        return [text]
    return [f"{axis} == {sizes[axis]}" for axis in sorted(sizes.keys() & map(str, condition.free_symbols))]


def written(expression: sympy.Basic) -> int | str:
    """As a manifest holds it."""
    if expression.is_Integer:
        return int(expression)
    return re.sub(r"math\.|torch\._?sym_", "", PythonPrinter().doprint(expression))
