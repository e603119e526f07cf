"""A call of a module, and its result, taken apart into tensors and everything else."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import GuardError
from ..format.signature import Output, Signature, TensorMeta, TensorSpec

DEVICES = ("cuda", "cpu")
_SCALARS = (type(None), bool, int, float, str)
_POSITIONAL_ONLY = inspect.Parameter.POSITIONAL_ONLY


class Call:
    """Arguments bound to their names, so that every way to spell one call comes out the same."""

    def __init__(
        self, bound: inspect.BoundArguments, positional: int, autocast: dict[str, torch.dtype]
    ) -> None:
        self._bound = bound
        self.positional = positional
        self.autocast = autocast
        self.tensors: dict[str, Tensor] = {}
        self.scalars: dict[str, object] = {}
        self.constants = {f"autocast on {device}": dtype_name(dtype) for device, dtype in autocast.items()}
        for name, value in bound.arguments.items():
            self._add(name, value)

    @classmethod
    def bind(cls, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise GuardError(f"the arguments do not fit `forward`: {error}") from None
        bound.apply_defaults()
        autocast = {
            name: torch.get_autocast_dtype(name) for name in DEVICES if torch.is_autocast_enabled(name)
        }
        return cls(bound, len(args), autocast)

    def key(self) -> Hashable:
        """Equal for calls that differ only in the values of their tensors."""
        return (
            *self.constants.items(),
            *((path, each.dtype, each.device, each.shape) for path, each in self.tensors.items()),
        )

    def tensor_meta(self) -> dict[str, TensorMeta]:
        return {
            path: TensorMeta(dtype_name(tensor.dtype), tensor.device.type, tuple(tensor.shape))
            for path, tensor in self.tensors.items()
        }

    def signature(self, unread: Iterable[str] = ()) -> Signature:
        """That of a graph for these very sizes."""
        tensors = {path: TensorSpec(**meta._asdict()) for path, meta in self.tensor_meta().items()}
        return Signature(tensors=tensors, constants=self.constants, unread=tuple(sorted(unread)))

    def inputs(self) -> list[Tensor]:
        """The tensors, in the order of their paths."""
        return [self.tensors[path] for path in sorted(self.tensors)]

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Call:
        return Call(self._replaced(tensors), self.positional, self.autocast)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Call:
        """A call with `function` applied to each tensor. One passed under two names stays one."""
        distinct = {id(tensor): tensor for tensor in self.tensors.values()}
        results = {key: function(tensor) for key, tensor in distinct.items()}
        return self.with_tensors({path: results[id(tensor)] for path, tensor in self.tensors.items()})

    def sample(self, index: int, dims: Mapping[str, int]) -> dict[str, Tensor]:
        """The tensors for one sample of a batch, as a batch of one. `dims` says which have it, and where."""
        return self.tensors | {path: self.tensors[path].narrow(dim, index, 1) for path, dim in dims.items()}

    def without_autocast(self) -> Call:
        return Call(self._bound, self.positional, {})

    def run(self, forward: Callable[..., Any]) -> Any:
        with autocast(self.autocast):
            return self.prepared(forward, {})()

    def prepared(self, forward: Callable[..., Any], replacements: Mapping[str, Any]) -> Callable[[], Any]:
        """The call as it was spelt, since decorators tell keywords from positions. Autocast is not set."""
        bound = self._replaced(replacements) if replacements else self._bound
        parameters = bound.signature.parameters
        count = max(self.positional, sum(each.kind is _POSITIONAL_ONLY for each in parameters.values()))
        keywords = dict(zip(list(parameters)[count:], bound.args[count:], strict=False))
        return partial(forward, *bound.args[:count], **keywords, **bound.kwargs)

    def _replaced(self, replacements: Mapping[str, Any]) -> inspect.BoundArguments:
        def rebuilt(path: str, value: Any) -> Any:
            if path in replacements or (items := _items(value)) is None:
                return replacements.get(path, value)
            return _assemble(type(value), [(key, rebuilt(f"{path}.{key}", item)) for key, item in items])

        arguments = {name: rebuilt(name, value) for name, value in self._bound.arguments.items()}
        return inspect.BoundArguments(self._bound.signature, arguments)

    def _add(self, path: str, value: Any) -> None:
        if path in self.tensors or path in self.constants:
            raise GuardError(f"two arguments have the path `{path}`")
        if type(value) in _SCALARS:
            self.constants[path], self.scalars[path] = repr(value), value
        elif isinstance(value, Tensor):
            if not is_plain(value):
                raise GuardError(f"argument `{path}` is not a plain dense tensor")
            self.tensors[path] = value
        elif (items := _items(value)) is not None:
            self.constants[path] = f"{type(value).__name__}({', '.join(repr(key) for key, _ in items)})"
            for key, item in items:
                self._add(f"{path}.{key}", item)
        elif isinstance(value, torch.dtype | torch.device | Enum):
            self.constants[path] = str(value)
        elif type(value).__module__ == "numpy" and value.shape == ():
            self.constants[path] = f"{value.dtype}({value.item()!r})"
        else:
            raise GuardError(f"argument `{path}` is a {type(value).__name__}, which a graph cannot take")


def autocast(dtypes: Mapping[str, torch.dtype | None]) -> AbstractContextManager[Any]:
    """Switch autocast to a dtype, or off for None, on each device named."""
    stack = ExitStack()
    for device, dtype in dtypes.items():
        stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
    return stack


def is_plain(tensor: Tensor) -> bool:
    """Whether native code may read the tensor's memory as it is."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    ) or torch.compiler.is_compiling()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_tensor(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def split_output(value: Any, path: str = "output") -> tuple[Output, dict[str, Tensor]]:
    """The layout of a module's result, and its tensors by path."""
    if isinstance(value, Tensor):
        return Output(kind="tensor"), {path: value}
    if type(value) in _SCALARS:
        return Output(kind="constant", value=value), {}
    items = _items(value)
    if items is None or (type(value) is dict and not all(isinstance(key, str) for key in value)):
        raise GuardError(f"`{path}` is a {type(value).__name__}, which a graph cannot return")

    nodes, tensors = [], {}
    for key, item in items:
        node, found = split_output(item, f"{path}.{key}")
        nodes.append((str(key), node))
        tensors.update(found)
    cls = type(value)
    if cls in (tuple, list, dict):
        return Output.model_validate({"kind": cls.__name__, "items": nodes}), tensors
    return Output(kind="record", value=f"{cls.__module__}:{cls.__qualname__}", items=tuple(nodes)), tensors


def output_builder(layout: Output, owner: type) -> Callable[[Iterator[Tensor]], Any]:
    """The inverse of `split_output`, for a module of class `owner`."""
    if layout.kind == "tensor":
        return next
    if layout.kind == "constant":
        return lambda _: layout.value
    cls = {"tuple": tuple, "list": list, "dict": dict}.get(layout.kind) or _record_class(
        str(layout.value), owner
    )
    builders = [(key, output_builder(node, owner)) for key, node in layout.items]
    return lambda tensors: _assemble(cls, [(key, build(tensors)) for key, build in builders])


def _record_class(reference: str, owner: type) -> type:
    """Looks only at what is already imported: a manifest does not get to import anything."""
    module, _, name = reference.partition(":")
    for home in (module, owner.__module__):  # a script's classes move when it is imported
        found: Any = sys.modules.get(home)
        for part in name.split("."):
            found = getattr(found, part, None)
        if isinstance(found, type) and _is_record(found):
            return found
    raise GuardError(f"the output class {name} is not defined at the top level of {module}")


def _is_record(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))


def _items(value: Any) -> list[tuple[Any, Any]] | None:
    """The children of a container, or None for anything else."""
    cls = type(value)
    if cls in (tuple, list, torch.Size):
        return list(enumerate(value))
    if cls is dict:
        return list(value.items())
    if _is_record(cls):
        names = getattr(cls, "_fields", None) or [field.name for field in dataclasses.fields(value)]
        return [(name, getattr(value, name)) for name in names]
    return None


def _assemble(cls: type, items: Iterable[tuple[Any, Any]]) -> Any:
    if cls in (tuple, list, torch.Size):
        return cls([item for _, item in items])
    return dict(items) if cls is dict else cls(**dict(items))
