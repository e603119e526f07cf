"""A manifest's record of what the module's code did when the graph was built from it."""

from __future__ import annotations

from collections.abc import Mapping

from pydantic import NonNegativeInt, PositiveInt, model_validator

from .record import Record
from .signature import all_hold, is_size_expression

CHECKSUM_LENGTH = 4
SPELLING = 2
"""The version of how a trace writes its operations down. Digests of two spellings cannot be compared."""


class TraceOptions(Record):
    compiling: bool = False
    """What `torch.compiler.is_compiling()` answered."""
    autograd: bool = False
    positional: NonNegativeInt = 0
    """How many arguments the call passed by position."""
    factors: tuple[NonNegativeInt, ...] | None = None
    """Among the multiplications by a Python number, those whose number is an input of the graph.

    A trace without them chooses the floats that the code has from its state or its arguments.
    """


class Operations(Record):
    """The ATen operations of one trace. Code that makes the same ones computes what the graph does."""

    spelling: PositiveInt = 1
    digest: str
    checksums: str
    """A few digits for each operation, to find the first that differs."""
    sizes: dict[str, PositiveInt]
    """The size of each axis. The trace took the branches that these sizes take."""
    conditions: tuple[str, ...]
    """The sizes that take those branches."""
    inputs: tuple[NonNegativeInt, ...]
    """For each use of a weight, its index among the graph's `weights`."""
    options: TraceOptions
    layer_calls: tuple[NonNegativeInt, ...] = ()
    """For each call of an `nn.Linear`, how many operations came before it."""

    @model_validator(mode="after")
    def _speaks_of_its_axes_only(self) -> Operations:
        for condition in self.conditions:
            if not is_size_expression(condition, self.sizes):
                raise ValueError(f"{condition!r} is not a size expression")
        return self

    def holds_at(self, sizes: Mapping[str, int]) -> bool:
        return all_hold(self.conditions, sizes)
