"""A manifest's record of one graph. It grows in three steps: export, compilation and verification."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    model_validator,
)

from .operations import SPELLING, Operations
from .record import Name, Record
from .signature import Output, Signature, axis_name
from .versions import FutureFormatError

_MAX_CHECKS = 64

KNOWN_REQUIREMENTS = frozenset(("result_orders", "sparse_attention"))


def _permutation(order: tuple[int, ...]) -> tuple[int, ...]:
    if sorted(order) != list(range(len(order))):
        raise ValueError(f"{order} is no order of dims")
    return order


DimOrder = Annotated[tuple[int, ...], AfterValidator(_permutation)]
"""From the outermost dim to the innermost."""
CustomOperation = Annotated[str, StringConstraints(pattern=r"^\w+::\w+$")]


class Check(Record):
    """The gate's figures for one output on one probe. Errors are norms, relative to the block's update."""

    probe: str
    output: str
    maxdiff: float
    """The largest absolute difference from eager."""
    error: float
    bound: float
    reference: Literal["eager", "float32", "float64", "8-bit reference"]
    """What `error` is measured against."""
    maxdiff_bound: float | None = None

    @property
    def passed(self) -> bool:
        return self.error <= self.bound and self.maxdiff <= (self.maxdiff_bound or math.inf)

    @property
    def share_of_bound(self) -> float:
        return self.error / self.bound if self.bound else 0

    def __str__(self) -> str:
        limit = f" (bound {self.maxdiff_bound:.2e})" if self.maxdiff_bound else ""
        return (
            f"{self.probe}, {self.output}: maxdiff {self.maxdiff:.2e}{limit}, "
            f"error {self.error:.2e} against {self.reference} (bound {self.bound:.2e})"
        )


class ExportedGraph(Record):
    name: Name
    requires: tuple[str, ...] = ()
    """The fields that a loader must not ignore. One that does not know them all refuses the package."""
    modules: tuple[str, ...]
    """Paths of the modules that it served in the model it was built from."""
    module_class: str
    fingerprint: str
    """Digest of the structure of the module that was traced. One with the same is always patched."""
    unquantized_fingerprint: str
    """What that digest was before the module's weights were quantised."""
    largest_weight: str | None = None
    """Its dtype and shape. A module that has such a tensor may make the same operations."""
    host_weights: tuple[str, ...] = ()
    """Tensors of the module that stay on the CPU while the graph runs on a GPU."""
    channels_last: tuple[str, ...] = ()
    """Arguments of five dims that the native code takes in this layout. It takes the others contiguous."""
    argument_orders: dict[str, DimOrder] = Field(default_factory=dict)
    """For the arguments that the examples passed transposed, so that `load` can prepare for those."""
    result_orders: dict[NonNegativeInt, DimOrder] = Field(default_factory=dict)
    """By index, the results that eager lays out otherwise than a trace does, for contiguous inputs."""
    auxiliary: bool = False
    """Whether it is for one of the config's `auxiliary` modules."""
    code: str
    """Digest of the Python code that defines the module."""
    signature: Signature
    output: Output
    operations: tuple[Operations, ...]
    """One for each way that the code branches on sizes. A graph from format 1 has none."""
    weights: tuple[str, ...] = ()
    """Where the traced module kept the tensors that the graph takes."""
    weight_layout: str | None = None
    """Digest of how they are quantised."""
    checks_values: bool = False
    """Whether the native code has one more output, which is false if eager would have raised."""
    custom_operations: tuple[CustomOperation, ...] = ()
    """Those that the module's code calls. The loading process has to have them registered."""
    factor_count: int = 0
    """How many numbers it takes after the arguments."""
    lora_matches: dict[str, int] = Field(default_factory=dict)
    """Like `matches`, in the form that takes LoRAs."""
    attention: str | None = None
    """The attention kernel that measured fastest, and that tracing preferred."""
    quantized_attention: tuple[int, ...] = ()
    """Among the module's calls of attention, those that run in the package's attention backend."""
    sparse_attention: tuple[int, ...] = ()
    """Those among them that can skip tiles. With any, it takes a `Sparsity` after the numbers."""
    matches: dict[str, int] = Field(default_factory=dict)
    """For each pass that applied, how many operations it replaced."""

    @model_validator(mode="after")
    def _operations_fit(self) -> ExportedGraph:
        for each in self.operations:
            if (
                set(each.inputs) != set(range(len(self.weights)))
                or each.sizes.keys() != self.signature.axes.keys()
                or len(each.options.factors or ()) != self.factor_count
            ):
                raise ValueError("its operations are for other inputs or axes")
        return self

    @property
    def channels_last_state(self) -> range:
        """The outputs for carried state. Those of five dims stay in the layout that the next call takes."""
        is_carried = self.output.kind == "stateful" and self.matches.get("channels_last")
        return (
            range(self.output.items[0][1].tensor_count, self.output.tensor_count) if is_carried else range(0)
        )

    @property
    def file(self) -> str:
        return f"{self.name}.pt2"

    @property
    def lora_file(self) -> str:
        return lora_file(self.name)

    @property
    def structure_file(self) -> str:
        """It has the entries of the fingerprint, so that a mismatch can be explained."""
        return f"{self.name}.structure.json"


class CompiledGraph(ExportedGraph):
    sha256: str
    lora_sha256: str | None = None
    """None if it serves no LoRA."""
    autotuned: bool = False
    """Whether max_autotune was asked for, and its result measured faster."""
    needs: tuple[str, ...] = ()
    """The newest symbol version that the file takes from each system library, like `GLIBC_2.34`."""

    @property
    def binaries(self) -> dict[str, str]:
        """The SHA-256 of each, by file name."""
        return {self.file: self.sha256} | ({self.lora_file: self.lora_sha256} if self.lora_sha256 else {})


class Graph(CompiledGraph):
    """A graph that has passed the gate."""

    checks: tuple[Check, ...] = ()
    """All of them, or the worst if there were very many. See `summarised`."""
    attention_checks: tuple[Check, ...] = ()
    """The checks of the attention backend's kernel by itself."""
    lora_checks: tuple[Check, ...] = ()
    """With random LoRAs. In the last, `error` is the share of a weak LoRA's effect that is missing."""
    quantization_error: float | None = None
    """How far the graph is from the unquantised module, measured like a check's error."""
    eager_ms: float | None = None
    compiled_ms: float | None = None
    timings: tuple[tuple[PositiveInt, PositiveFloat, PositiveFloat], ...] = ()
    """For calls of one sample, from small to large: the inputs' elements, its milliseconds, and eager's."""


def require_known(graph: Mapping[str, Any]) -> None:
    """Before the record is validated, since what this release does not know may also look damaged."""
    spellings = {each.get("spelling", 1) for each in graph.get("operations", ())}
    unknown = [f"`{each}`" for each in graph.get("requires", ()) if each not in KNOWN_REQUIREMENTS]
    unknown += [f"operations in spelling {each}" for each in spellings if each > SPELLING]
    if unknown:
        raise FutureFormatError(
            f"requires {unknown[0]}, which this aotpress does not know. Upgrade aotpress."
        )


def summarised(checks: Sequence[Check]) -> tuple[Check, ...]:
    """Where there are many, only those with each output's largest maxdiff and its error nearest the bound."""
    if len(checks) <= _MAX_CHECKS:
        return tuple(checks)
    by_output = defaultdict(list)
    for check in checks:
        by_output[check.output].append(check)
    measures = (attrgetter("maxdiff"), attrgetter("share_of_bound"))
    return tuple(dict.fromkeys(max(each, key=key) for each in by_output.values() for key in measures))


def speedup(graphs: Sequence[Graph]) -> float | None:
    """Over all the modules that they serve, at the first example's size."""
    eager = sum((graph.eager_ms or 0) * len(graph.modules) for graph in graphs)
    compiled = sum((graph.compiled_ms or 0) * len(graph.modules) for graph in graphs)
    return eager / compiled if compiled else None


def lora_file(graph: str) -> str:
    """The same graph, with a LoRA's matrices as further inputs for each call of a linear layer."""
    return f"{graph}.lora.pt2"


def graph_stem(module_class: str) -> str:
    """A graph's name is this, then `-2` for the second of its class, and so on."""
    return axis_name(module_class)[:80] or "Module"
