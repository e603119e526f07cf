"""From a module and a call to an exported program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor, nn
from torch._export.utils import _compiling_state_context
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from ...core.accuracy import without_tf32
from ...core.calls.call import Call
from ...core.calls.outputs import is_state, split_output
from ...core.collector import without_collections
from ...core.modules.forward import forwards_replaced, original_forward
from ...core.modules.structure import Structure
from ...environment import Environment
from ...errors import BuildError
from ...format.signature import NOTHING, Output, Signature, TensorSpec
from ...kernels.attention.sparsity import Sparsity
from ...lora.export import example_inputs, lora_applied
from ...precision.schemes import names_for
from ...tracing.errors import explained, located
from ...tracing.operations.sizes import spelt_out, written
from ...tracing.weights import Weights
from ..capture.summary import TraceSummary
from ..inductor.cpp_build import CppBuild
from ..inductor.generate import generate, without_input_checks
from ..passes import Passes, applicable
from ..passes.base import PassContext
from ..passes.manager import PassManager
from ..placeholders import Placeholders
from ..shapes.dynamic import AxisError, DimRef, DynamicDim
from . import workarounds
from .substitution import Substitution, scalars_substituted
from .value_checks import add_value_checks

_Tensors = Sequence[Tensor]


class FixedAxisError(AxisError):
    """Tracing found that a declared axis can have one size only."""


class ExportedModule:
    """A module traced as a function of its weights and of one call's tensors."""

    output: Output
    matches: dict[str, int]
    """For each pass that applies, how many operations it replaced."""
    weights: dict[str, Tensor]
    """Those that the module's code uses, wherever it keeps them."""
    channels_last: tuple[str, ...]
    """The arguments that it takes in that layout."""
    scalar_inputs: tuple[float, ...]
    """The numbers that it takes as inputs, as they are now."""

    def __init__(
        self,
        module: nn.Module,
        call: Call,
        dims: Sequence[DynamicDim],
        passes: Passes,
        context: PassContext,
        unread: Collection[str],
    ) -> None:
        """The schemes of `context` are found here."""
        environment = context.environment
        summary = TraceSummary.of(module, call, environment.device)
        self.weights = summary.weights()
        self.scalar_inputs = summary.scalar_inputs
        self.custom_operations = tuple(sorted(summary.trace.custom_operations))
        self.checks_values = environment.device == "cpu"
        self.call = call
        self._unread = unread
        self._dims = dims
        self._passes = passes
        self._environment = environment
        bindings, used = Structure(module).bindings, Weights(self.weights)
        paths = sorted(call.signature(unread).inputs)
        context = replace(context, schemes=names_for(used.quantized))
        layers = summary.layers * context.has_lora
        outside = set(map(id, used.tensors.values())) - set(map(id, bindings.tensors))

        carried = (path for path in call.contained() if path in paths and call.tensors[path].ndim == 5)
        self.channels_last = tuple(carried) if "channels_last" in applicable(passes, context) else ()

        def function(
            weights: _Tensors,
            arguments: _Tensors,
            scalar_inputs: _Tensors,
            sparsity: _Tensors,
            lora: _Tensors,
        ) -> _Tensors:
            given = dict(zip(map(id, used.tensors.values()), weights, strict=True))
            with (
                bindings.replaced([given.get(id(each), each) for each in bindings.tensors]),
                PassManager(
                    passes, replace(context, sparsity=Sparsity(*sparsity) if sparsity else None)
                ) as manager,
                Substitution({key: given[key] for key in outside}) if outside else nullcontext(),
                scalars_substituted(summary, scalar_inputs, environment.device),
                lora_applied(layers, lora),
                workarounds.EqualKeysAndValues(),
            ):
                result = call.with_tensors(dict(zip(paths, arguments, strict=True))).run(
                    original_forward(module)
                )
            self.matches = manager.matches
            self.output, tensors = split_output(result)
            if manager.matches.get("channels_last"):  # the next call takes the state as this one leaves it
                tensors = {
                    path: _channels_last(each) if is_state(path) else each.contiguous()
                    for path, each in tensors.items()
                }
            flag = [torch.ones((), dtype=torch.bool, device="cpu")] if self.checks_values else []
            return *tensors.values(), *flag

        # Each with a storage of its own: tracing wires two inputs that share one into one.
        examples = [*used.tensors.values(), *(call.tensors[path] for path in paths)]
        placeholders = Placeholders(examples)
        inputs = [placeholders.like(each, torch.contiguous_format) for each in examples]
        count, autograd = len(used.tensors), summary.trace.options.autograd
        for index in map(paths.index, self.channels_last):
            inputs[count + index] = placeholders.like(inputs[count + index], torch.channels_last_3d)
        device = next((each.device for each in inputs if not each.is_cpu), "cpu")
        scalar_inputs = [
            torch.full((), each, dtype=torch.float32, device=device) for each in self.scalar_inputs
        ]
        lora, ranks = example_inputs(layers)
        sparsity = [*Sparsity.dense(device)] if context.sparse_attention else []
        arguments = (inputs[:count], inputs[count:], scalar_inputs, sparsity, lora)
        free = [
            {dim: torch.export.Dim.AUTO for name, dim in (each.ref for each in dims) if name == path}
            for path in paths
        ]
        try:
            with _tracing():
                self._exported = torch.export.export(
                    _Function(_unrolled(function, arguments) if autograd else function),
                    arguments,
                    dynamic_shapes=(
                        [None] * count,
                        free,
                        *([None] * len(each) for each in arguments[2:4]),
                        ranks,
                    ),
                    strict=False,
                )
        except GuardOnDataDependentSymNode as error:
            raise explained(error) from error
        except TypeError as error:
            if "unhashable" not in str(error) or "SymInt" not in str(error):
                raise
            cause = located("it uses a size that varies as a key", error)
            raise BuildError(cause, "Compute the value without the cache or the dict.") from error
        _require_no_weights(self._exported, dict(bindings.items()))
        workarounds.subtract_complex_by_adding(self._exported.graph_module)
        if not call.autocast:
            workarounds.keep_casts_to_half(self._exported.graph_module)
        add_value_checks(self._exported.graph_module, self.checks_values)
        workarounds.drop_dead_code(self._exported.graph_module)

        fakes = [node.meta["val"] for node in self._exported.graph.find_nodes(op="placeholder")]
        first = len(fakes) - sum(map(len, arguments[1:]))
        self._fakes = dict(zip(paths, fakes[first : first + len(paths)], strict=True))
        self._shape_env: ShapeEnv = fakes[0].fake_mode.shape_env

    def compile(self, folder: Path, options: Mapping[str, Any]) -> CppBuild:
        self._bound_sizes()
        for name in (name for name, count in self.matches.items() if count):
            options = {**self._passes[name].inductor_options, **options}
        if not self._environment.cuda:
            workarounds.require_cpu_dtypes(self._exported.graph)
        workarounds.forget_fake_results(self._shape_env)
        with _tracing(), without_input_checks():
            return generate(self._exported, folder, self._environment, options)

    def signature(self) -> Signature:
        """The calls that the graph is right for. Compiling may assume more about them, so ask afterwards."""
        axes, solution = self._axes()
        ranges = {symbol: ValueRanges(each.low, each.high) for symbol, each in axes.items()}
        # A condition with other symbols is on a tensor's values, and the graph checks it for itself.
        conditions = [
            each
            for each in (assumed.xreplace(solution) for assumed in self._assumptions())
            if each.free_symbols <= set(axes) and not _always(each, ranges)
        ]
        traced = {each.name: self.call.tensors[each.ref[0]].shape[each.ref[1]] for each in axes.values()}
        return Signature(
            tensors={
                path: TensorSpec(
                    dtype=meta.dtype,
                    device=meta.device,
                    shape=tuple(
                        written(self._size(path, dim).xreplace(solution)) for dim in range(len(meta.shape))
                    ),
                )
                for path, meta in self.call.tensor_meta().items()
            },
            constants=self.call.constants,
            axes={each.name: (each.low, each.high) for each in axes.values()},
            conditions=tuple(dict.fromkeys(text for each in conditions for text in spelt_out(each, traced))),
            optional=tuple(
                path
                for path, each in self.call.constants.items()
                if path.endswith("_kwargs") and each in NOTHING
            ),
            unread=tuple(sorted(self._unread)),
            size_arguments=self.call.size_arguments,
            factors=tuple(
                path
                for path, each in self.call.scalars.items()
                if type(each) is float and each in self.scalar_inputs
            ),
        )

    def tied_to(self, refs: Sequence[DimRef]) -> list[DimRef]:
        """The dims whose size changes when one of these does, directly or through others."""
        symbols = {each.ref: self._size(*each.ref).free_symbols for each in self._dims}
        reached: set[sympy.Symbol] = set().union(*(symbols[ref] for ref in refs))
        links = [*symbols.values(), *(each.free_symbols for each in self._equations())]
        for _ in links:
            reached = reached.union(*(each for each in links if each & reached))
        return [ref for ref, each in symbols.items() if each & reached]

    def _size(self, path: str, dim: int) -> sympy.Expr:
        size = self._fakes.get(path, self.call.tensors[path]).shape[dim]
        return (
            self._shape_env.replace(size.node.expr) if isinstance(size, torch.SymInt) else sympy.Integer(size)
        )

    def _axes(self) -> tuple[dict[sympy.Symbol, DynamicDim], dict[sympy.Symbol, sympy.Expr]]:
        """Dims that are enough to give every size, and each of the tracer's symbols in terms of them."""
        axes: dict[sympy.Symbol, DynamicDim] = {}
        solution: dict[sympy.Symbol, sympy.Expr] = {}
        equations = self._equations()
        for each in sorted(
            self._dims, key=lambda each: (not each.declared, not self._size(*each.ref).is_Symbol)
        ):
            size = self._size(*each.ref).xreplace(solution)
            axis = sympy.Symbol(each.name, integer=True, positive=True)
            unknown = sorted(size.free_symbols - set(axes), key=str)
            if unknown and _is_linear(size, unknown[0]):
                solution = _solved(solution, size - axis, unknown[0])
                axes[axis] = each
                for equation in equations:
                    rest = equation.xreplace(solution).expand()
                    unknown = list(rest.free_symbols - set(axes))
                    if len(unknown) == 1 and _is_linear(rest, unknown[0]):
                        solution = _solved(solution, rest, unknown[0])
            elif each.declared or (each.follows and size.is_Integer):  # Dim.AUTO specialises silently
                what = f"dim {each.ref[1]} of `{each.ref[0]}`" if each.follows else "it"
                raise FixedAxisError(
                    f"the axis `{each.follows or each.name}` did not stay dynamic: the model fixes {what} at "
                    f"{written(size)}. "
                    "Remove the axis (`axes = {}` removes inherited ones), or choose targets further inside."
                )
        return axes, solution

    def _assumptions(self) -> list[sympy.Basic]:
        env = self._shape_env
        assumed = [guard.expr for guard in env.guards]
        assumed += [each.expr for asserts in env.deferred_runtime_asserts.values() for each in asserts]
        return list(map(env.replace, assumed))

    def _equations(self) -> list[sympy.Expr]:
        """What must be zero. The tracer leaves `a + n == b + n` as it is, and never concludes `a == b`."""
        return [(each.lhs - each.rhs).expand() for each in self._assumptions() if isinstance(each, sympy.Eq)]

    def _bound_sizes(self) -> None:
        """Told how large the sizes can get, Inductor indexes with 32 bits, which is faster."""
        axes, solution = self._axes()
        ranges = {symbol: ValueRanges(each.low, each.high) for symbol, each in axes.items()}
        for symbol, size in solution.items():
            known = self._shape_env.var_to_range[symbol]
            high = max(sympy.ceiling(bound_sympy(size, ranges).upper), known.lower + 1)  # never one value
            self._shape_env.var_to_range[symbol] = ValueRanges(known.lower, min(known.upper, high))


def compile_bound(
    module: nn.Module,
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
    dims: Mapping[Tensor, Sequence[int]],
    passes: Passes,
    folder: Path,
    environment: Environment,
    options: Mapping[str, Any],
) -> CppBuild:
    """The usual export, whose graph names its weights and takes the call as it is spelt. `dims` vary."""
    forward = original_forward(module)

    @functools.wraps(forward)
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        with PassManager(passes, PassContext(environment)):
            return forward(*args, **kwargs)

    shapes: Any = torch.export.ShapesCollection()
    for tensor, varying in dims.items():
        shapes[tensor] = dict.fromkeys(varying, torch.export.Dim.DYNAMIC)
    with _tracing():
        with forwards_replaced({module: rewritten}):
            exported = torch.export.export(module, *arguments, dynamic_shapes=shapes, strict=False)
        if exported.constants:
            raise BuildError(
                f"{type(module).__name__} makes a constant tensor as it runs. That is in no state dict, so "
                "the stock loader would leave it unset. Leave out the stock format, and use `aotpress.load`."
            )
        return generate(exported, folder, environment, options)


class _Function(nn.Module):
    """A module without state, so that export finds no weights to put into the package."""

    def __init__(self, function: Callable[..., _Tensors]) -> None:
        super().__init__()
        self._function = function

    def forward(
        self,
        weights: _Tensors,
        arguments: _Tensors,
        scalar_inputs: _Tensors,
        sparsity: _Tensors,
        lora: _Tensors,
    ) -> _Tensors:
        return self._function(weights, arguments, scalar_inputs, sparsity, lora)


def _require_no_weights(exported: torch.export.ExportedProgram, weights: Mapping[str, Tensor]) -> None:
    kept = {
        each.untyped_storage().data_ptr()
        for each in exported.constants.values()
        if type(each) in (Tensor, nn.Parameter)
    }
    for path, weight in weights.items():
        if weight.numel() and weight.untyped_storage().data_ptr() in kept:
            raise BuildError(
                f"it uses `{path}` only while it is exported, so the graph would keep a copy of it"
            )


def _unrolled(function: Callable[..., _Tensors], arguments: tuple[Any, ...]) -> Callable[..., Any]:
    """`function` with its backward pass as plain operations, since export cannot trace autograd."""
    with _compiling_state_context():  # libraries leave out their checks on values, as they do for export
        graph: Callable[..., Any] = make_fx(function, tracing_mode="fake")(*arguments).forward
    return graph


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(
        memory_format=torch.channels_last_3d if tensor.ndim == 5 else torch.contiguous_format
    )


@contextmanager
def _tracing() -> Iterator[None]:
    choose_backend = torch._C._select_conv_backend

    def choose_freely(*args: Any, **kwargs: Any) -> Any:
        # Eager picks a CPU convolution by size (batch < 16, for one), and tracing would take that for a limit
        # of the graph. It is none: the graph picks again on each call, and the gate runs both ends.
        image = args[0] if args else kwargs["input"]
        env = image.fake_mode.shape_env if image.device.type == "cpu" and image.ndim == 4 else None
        with env.suppress_guards() if env else nullcontext():
            return choose_backend(*args, **kwargs)

    with (
        torch.no_grad(),
        without_collections(),  # they would take an eighth of the time
        without_tf32(),
        mock.patch.object(torch._C, "_select_conv_backend", choose_freely),
    ):
        yield


def _is_linear(expression: sympy.Expr, symbol: sympy.Symbol) -> bool:
    return bool(expression.is_polynomial(symbol) and sympy.degree(expression, symbol) == 1)


def _solved(
    solution: dict[sympy.Symbol, sympy.Expr], zero: sympy.Expr, symbol: sympy.Symbol
) -> dict[sympy.Symbol, sympy.Expr]:
    plain = sympy.Dummy()  # with a symbol that is known to be positive, `solve` may drop the answer
    found = {symbol: sympy.solve(zero.xreplace({symbol: plain}), plain)[0]}
    return {known: value.xreplace(found) for known, value in solution.items()} | found


def _always(condition: sympy.Basic, ranges: dict[sympy.Symbol, ValueRanges[Any]]) -> bool:
    try:
        return bool(bound_sympy(condition, ranges).lower == sympy.true)
    except (AssertionError, NotImplementedError, KeyError):  # beyond its interval arithmetic
        return False
