"""Which calls a graph serves, and what it returns."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from types import CodeType
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, model_validator

from ..errors import GuardError

NOTHING = ("None", "dict()")
"""The two ways to pass no options, as `Signature.constants` writes them."""
AS_BUILT = "Call it as in the build, or add an example of this call and build again."
ADD_A_SIZE = "Add an axis or an example of this size, and build again."
_TENSOR = "a tensor"


class TensorMeta(NamedTuple):
    """A tensor of a live call, without its values."""

    dtype: str
    device: str
    shape: tuple[int, ...]


class TensorSpec(BaseModel):
    model_config = ConfigDict(frozen=True)

    dtype: str
    device: str
    shape: tuple[int | str, ...]
    """A fixed size, an axis, or an expression of axes such as `image_tokens + 512`."""


class Signature(BaseModel):
    """Arguments go by their path in the call: `temb`, `image_rotary_emb.0`, `options.scale`."""

    model_config = ConfigDict(frozen=True)

    tensors: dict[str, TensorSpec]
    constants: dict[str, str]
    """Everything that is not a tensor. The graph has these values baked in."""
    axes: dict[str, tuple[int, int]] = {}
    """The verified range of each dynamic axis, both ends included."""
    conditions: tuple[str, ...] = ()
    """What else tracing assumed about the axes, such as `height % 8 == 0`."""
    optional: tuple[str, ...] = ()
    """Arguments that callers leave empty in both ways, with None and with an empty dict."""
    unread: tuple[str, ...] = ()
    """Tensors, numbers and strings that the code does not read. Any other of the same kind will do."""
    factors: tuple[str, ...] = ()
    """Numbers that the graph takes as inputs. Another value will do if the operations stay the same."""
    size_arguments: tuple[str, ...] = ()
    """Integers that vary as sizes do. Each is in `tensors`, as one of that length whose values are unused."""
    per_sample: str | None = None
    """A batch axis that the native code does not have. It is called once for each sample."""

    @model_validator(mode="after")
    def _speaks_of_its_axes_only(self) -> Signature:
        sizes = (str(size) for spec in self.tensors.values() for size in spec.shape)
        for expression in (*sizes, *self.conditions):
            if unknown := set(_parse(expression).co_names) - self._defining_dims().keys() - _FUNCTIONS.keys():
                raise ValueError(f"{expression!r} uses {min(unknown)}, which is the size of no tensor")
        if self.per_sample not in (None, *self._defining_dims()):
            raise ValueError(f"{self.per_sample!r} is the size of no tensor")
        for path in set(self.size_arguments) - self.inputs.keys():
            raise ValueError(f"the size argument {path!r} has no tensor")
        return self

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        """The tensors that the graph takes. It takes them in the order of their paths."""
        return {path: each for path, each in self.tensors.items() if path not in self.unread}

    def masked(self, constants: Mapping[str, str]) -> frozenset[tuple[str, str]]:
        """The constants of a call, as far as the code reads them."""
        return frozenset((path, "" if path in self.unread else each) for path, each in constants.items())

    def mismatch(self, constants: Mapping[str, str], tensors: Mapping[str, TensorMeta]) -> GuardError | None:
        """Why the graph must not serve this call, or None if it may."""
        for path in constants.keys() & self.size_arguments:
            return GuardError(f"argument `{path}` is {constants[path][:120]}, built for a size", AS_BUILT)
        given = {**constants, **dict.fromkeys(tensors, _TENSOR)}
        built = {**self.constants, **dict.fromkeys(self.tensors, _TENSOR)}
        for path in {*given, *built}:
            if self._is_left_to_the_trace(path, given.get(path), built.get(path)):
                given[path] = built[path] = ""
        if difference := first_difference(given, built):
            return GuardError(f"argument {difference}", AS_BUILT)

        for path, spec in self.inputs.items():
            tensor = tensors[path]
            if (tensor.dtype, tensor.device) != (spec.dtype, spec.device):
                found, wanted = (f"{each.dtype} on {each.device}" for each in (tensor, spec))
                return GuardError(f"argument `{path}` is {found}, built for {wanted}", AS_BUILT)
            if len(tensor.shape) != len(spec.shape):
                return self._wrong_shape(path, tensor)
        try:
            return self._size_mismatch(tensors)
        except (ArithmeticError, TypeError, ValueError) as error:
            return GuardError(f"the sizes {self.sizes(tensors)} do not fit the graph ({error})", ADD_A_SIZE)

    def sizes(self, tensors: Mapping[str, TensorMeta]) -> dict[str, int]:
        """The size of each axis in a call."""
        return {axis: tensors[path].shape[dim] for axis, (path, dim) in self._defining_dims().items()}

    def shapes(self, sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor when the axes have these sizes."""
        return {
            path: tuple(int(evaluate(str(size), sizes)) for size in spec.shape)
            for path, spec in self.tensors.items()
        }

    def input_shapes(self, sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
        return {path: shape for path, shape in self.shapes(sizes).items() if path in self.inputs}

    def elements(self, sizes: Mapping[str, int]) -> int:
        """Of all the inputs, when the axes have these sizes."""
        return sum(math.prod(shape) for path, shape in self.shapes(sizes).items() if path not in self.unread)

    def one_sample(self, sizes: Mapping[str, int]) -> dict[str, int]:
        return {**sizes, **({self.per_sample: 1} if self.per_sample else {})}

    def sample_dims(self) -> dict[str, int]:
        """For each input that has the `per_sample` axis, its dim."""
        shapes = ((path, spec.shape) for path, spec in self.inputs.items())
        return {path: shape.index(self.per_sample) for path, shape in shapes if self.per_sample in shape}

    def covers(self, sizes: Mapping[str, int]) -> bool:
        """Whether the graph serves calls whose axes have these sizes, each of which is in its range."""
        shapes = self.shapes(sizes)
        tensors = {
            path: TensorMeta(each.dtype, each.device, shapes[path]) for path, each in self.tensors.items()
        }
        is_possible = all(size > 0 for path in self.inputs for size in shapes[path])
        return is_possible and self.mismatch(self.constants, tensors) is None

    def _is_left_to_the_trace(self, path: str, given: str | None, built: str | None) -> bool:
        """Versions of a library differ in their options, and in how they pass none."""
        if given is None or built is None:
            return _TENSOR not in (given, built)
        return (given in NOTHING and built in NOTHING) or (
            path in (*self.unread, *self.factors) and is_scalar(given) and is_scalar(built)
        )

    def _defining_dims(self) -> dict[str, tuple[str, int]]:
        dims: dict[str, tuple[str, int]] = {}
        for path, spec in self.tensors.items():
            for dim, size in enumerate(spec.shape):
                if isinstance(size, str) and size in self.axes:
                    dims.setdefault(size, (path, dim))
        return dims

    def _size_mismatch(self, tensors: Mapping[str, TensorMeta]) -> GuardError | None:
        sizes = self.sizes(tensors)
        for axis, (path, dim) in self._defining_dims().items():
            low, high = self.axes[axis]
            if not low <= sizes[axis] <= high:
                return GuardError(
                    f"argument `{path}` has size {sizes[axis]} in dim {dim}, built for {low} to {high}",
                    "Widen that axis's `range` in the config, and build again.",
                )
        for path, spec in self.inputs.items():
            if tensors[path].shape != tuple(evaluate(str(size), sizes) for size in spec.shape):
                return self._wrong_shape(path, tensors[path])
        for condition in self.conditions:
            if not evaluate(condition, sizes):
                return GuardError(f"the sizes {sizes} do not satisfy `{condition}`", ADD_A_SIZE)
        return None

    def _wrong_shape(self, path: str, tensor: TensorMeta) -> GuardError:
        built = ", ".join(map(str, self.tensors[path].shape))
        return GuardError(
            f"argument `{path}` has shape {list(tensor.shape)}, built for [{built}]", ADD_A_SIZE
        )


class Output(BaseModel):
    """A node of the value that the module returns. Its tensors are the graph's outputs, in order."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["tensor", "constant", "tuple", "list", "dict", "record", "stateful", "assignment"]
    value: bool | int | float | str | None = None
    """A constant's value, a record's `module:Class`, or an assignment's key."""
    items: tuple[tuple[str, Output], ...] = ()
    """In a stateful node, the result and then each assignment under the path of its container."""

    @property
    def tensor_count(self) -> int:
        return (self.kind == "tensor") + sum(node.tensor_count for _, node in self.items)


def first_difference(given: Mapping[str, str], built: Mapping[str, str]) -> str | None:
    for path in {**built, **given}:
        if given.get(path) != built.get(path):
            return (
                f"`{path}` is {given.get(path, 'absent')[:120]}, built for {built.get(path, 'absent')[:120]}"
            )
    return None


def evaluate(expression: str, sizes: Mapping[str, int]) -> float:
    value: float = eval(_parse(expression), {"__builtins__": _FUNCTIONS}, dict(sizes))
    return value


def all_hold(conditions: Collection[str], sizes: Mapping[str, int]) -> bool:
    return all(evaluate(condition, sizes) for condition in conditions)


def is_scalar(constant: str) -> bool:
    """Whether it is a number or a string."""
    return bool(re.fullmatch(r"-?[\d.]+(e[-+]\d+)?|'.*'|\".*\"", constant))


def is_size_expression(expression: str, axes: Collection[str]) -> bool:
    try:
        return set(_parse(expression).co_names) <= {*axes, *_FUNCTIONS}
    except ValueError:
        return False


def axis_name(text: str) -> str:
    """`text` as a name that an expression can hold."""
    return re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")


_FUNCTIONS = {
    each.__name__: each
    for each in (min, max, abs, float, round, math.floor, math.ceil, math.trunc, math.sqrt)
}
_ARITHMETIC = (
    *(ast.Expression, ast.Name, ast.Load, ast.Constant, ast.Call),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Div, ast.Mod, ast.Pow, ast.UnaryOp, ast.USub),
    *(ast.BoolOp, ast.boolop, ast.Not, ast.Compare, ast.cmpop),
)


@lru_cache(maxsize=1024)
def _parse(expression: str) -> CodeType:
    """Expressions come from manifests, so they get arithmetic and comparisons, and no more."""
    try:
        tree = ast.parse(expression, mode="eval")
    except SyntaxError:
        raise ValueError(f"{expression!r} is not a size expression") from None
    for node in ast.walk(tree):
        if not isinstance(node, _ARITHMETIC) or not isinstance(getattr(node, "value", 0), int | float):
            raise ValueError(f"{expression!r} is not a size expression")
        is_power = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow)
        if is_power and not re.fullmatch(r"\w+ \*\* \d", ast.unparse(node)):  # or it could take for ever
            raise ValueError(f"{expression!r} is not a size expression")
    return compile(tree, "<size>", "eval")
