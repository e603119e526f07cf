"""A call of a module, taken apart into tensors and everything else."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...errors import GuardError
from ...format.signature import Signature, TensorMeta, TensorSpec
from .containers import SCALARS, ArgumentState, assemble, declared_fields, items_of

DEVICES = ("cuda", "cpu")
MAX_SIZE_ARGUMENT = 2**24
_MAX_DEPTH = 24
"""How deeply containers may nest. Objects that refer to each other would have no end."""
_PASS_TENSORS = "Pass plain tensors and numbers, or objects of those."
_POSITIONAL_ONLY = inspect.Parameter.POSITIONAL_ONLY


class Call:
    """Arguments bound to their names, so that every way to spell one call comes out the same."""

    def __init__(
        self,
        bound: inspect.BoundArguments,
        positional: int,
        autocast: dict[str, torch.dtype],
        size_arguments: tuple[str, ...] = (),
    ) -> None:
        self._bound = bound
        self.positional = positional
        self.autocast = autocast
        self.size_arguments = size_arguments
        """Integers that a graph takes as the length of a tensor. Until the call runs, they are that."""
        self.classes: tuple[type, ...] = ()
        """The classes of the containers. Two classes may have one name, and other methods."""
        self.containers: dict[str, object] = {}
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

    def key(self, varying: Iterable[str] = ()) -> Hashable:
        """Equal for calls that differ only in the values of their tensors, and of the `varying` numbers."""
        return (
            self.classes,
            *self.masked(varying).items(),
            *(
                (path, each.dtype, each.device, each.shape, each.stride())
                for path, each in self.tensors.items()
            ),
        )

    def kind(self, unread: Iterable[str] = ()) -> Hashable:
        """Equal for calls that one graph may serve: they differ in sizes, values and `unread` arguments."""
        tensors = ((path, each.dtype, each.device, each.ndim) for path, each in self.tensors.items())
        return frozenset(
            (self.constants | dict.fromkeys(self.constants.keys() & unread, "")).items()
        ), frozenset(tensors)

    def masked(self, paths: Iterable[str]) -> dict[str, str]:
        """The constants, with only the type of each finite number at one of `paths`."""
        numbers = ((path, self.scalars.get(path)) for path in paths)
        return self.constants | {
            path: type(each).__name__
            for path, each in numbers
            if type(each) is int or (type(each) is float and math.isfinite(each))
        }

    def at(self, path: str) -> Any:
        return next(each[path] for each in (self.tensors, self.containers, self.scalars) if path in each)

    def tensor_meta(self) -> dict[str, TensorMeta]:
        return {
            path: TensorMeta(dtype_name(tensor.dtype), tensor.device.type, tuple(tensor.shape))
            for path, tensor in self.tensors.items()
        }

    def signature(self, unread: Iterable[str] = ()) -> Signature:
        """That of a graph for these very sizes."""
        tensors = {path: TensorSpec(**meta._asdict()) for path, meta in self.tensor_meta().items()}
        return Signature(
            tensors=tensors,
            constants=self.constants,
            unread=tuple(sorted(unread)),
            size_arguments=self.size_arguments,
        )

    def inputs(self) -> list[Tensor]:
        """The tensors, in the order of their paths."""
        return [self.tensors[path] for path in sorted(self.tensors)]

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Call:
        return Call(self._replaced(tensors), self.positional, self.autocast, self.size_arguments)

    def integers(self) -> dict[str, int]:
        """Those that could be sizes."""
        scalars = self.scalars.items()
        return {path: each for path, each in scalars if type(each) is int and 0 < each <= MAX_SIZE_ARGUMENT}

    def with_size_arguments(self, paths: Collection[str]) -> Call:
        lengths = {
            path: torch.zeros((), dtype=torch.uint8, device="cpu").expand(size)
            for path, size in self.integers().items()
            if path in paths
        }
        if not lengths:
            return self
        return Call(self._replaced(lengths), self.positional, self.autocast, (*self.size_arguments, *lengths))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Call:
        """A call with `function` applied to each tensor. One passed under two names stays one."""
        distinct = {id(tensor): tensor for tensor in self.tensors.values()}
        results = {key: function(tensor) for key, tensor in distinct.items()}
        return self.with_tensors({path: results[id(tensor)] for path, tensor in self.tensors.items()})

    def sample(self, index: int, dims: Mapping[str, int]) -> dict[str, Tensor]:
        """The tensors for one sample of a batch, as a batch of one. `dims` says which have it, and where."""
        return self.tensors | {path: self.tensors[path].narrow(dim, index, 1) for path, dim in dims.items()}

    def without_autocast(self) -> Call:
        return Call(self._bound, self.positional, {}, self.size_arguments)

    def state(self) -> ArgumentState:
        """What the caller's own containers hold now."""
        return ArgumentState(self._bound.arguments)

    def contained(self) -> list[str]:
        """The paths of the tensors in mutable containers, where a module may carry state."""
        containers = self.state().containers
        return [path for path in self.tensors if path.rpartition(".")[0] in containers]

    def run(self, forward: Callable[..., Any]) -> Any:
        """On copies of the containers. If `forward` assigns to their items, the outcome is `Stateful`."""
        run, state = self.prepared(forward, {})
        with autocast(self.autocast):
            return state.outcome(run())

    def prepared(
        self, forward: Callable[..., Any], replacements: Mapping[str, Any]
    ) -> tuple[Callable[[], Any], ArgumentState]:
        """The call as it was spelt, since decorators tell keywords from positions. Autocast is not set."""
        sizes = {path: replacements.get(path, self.tensors[path]).shape[0] for path in self.size_arguments}
        bound = self._replaced({**replacements, **sizes})
        parameters = bound.signature.parameters
        count = max(self.positional, sum(each.kind is _POSITIONAL_ONLY for each in parameters.values()))
        keywords = dict(zip(list(parameters)[count:], bound.args[count:], strict=False))
        run = partial(forward, *bound.args[:count], **keywords, **bound.kwargs)
        return run, ArgumentState(bound.arguments)

    def _replaced(self, replacements: Mapping[str, Any]) -> inspect.BoundArguments:
        arguments = {
            name: _rebuilt(name, value, replacements) for name, value in self._bound.arguments.items()
        }
        return inspect.BoundArguments(self._bound.signature, arguments)

    def _add(self, path: str, value: Any) -> None:
        if path in self.tensors or path in self.constants:
            raise GuardError(f"two arguments have the path `{path}`")
        if type(value) in SCALARS:
            self.constants[path], self.scalars[path] = repr(value), value
        elif isinstance(value, Tensor):
            if not is_plain(value):
                raise GuardError(f"argument `{path}` is not a plain dense tensor", _PASS_TENSORS)
            self.tensors[path] = value
        elif (items := items_of(value)) is not None:
            if path.count(".") > _MAX_DEPTH:
                raise GuardError(
                    f"argument `{path.partition('.')[0]}` refers to itself, or is nested too deeply",
                    _PASS_TENSORS,
                )
            keys = declared_fields(type(value)) or [key for key, _ in items]
            self.constants[path] = f"{type(value).__name__}({', '.join(map(repr, keys))})"
            self.classes += (type(value),)
            self.containers[path] = value
            for key, item in items:
                self._add(f"{path}.{key}", item)
        elif isinstance(value, torch.dtype | torch.device | Enum):
            self.constants[path] = str(value)
        elif type(value).__module__ == "numpy" and value.shape == ():
            self.constants[path] = f"{value.dtype}({value.item()!r})"
        else:
            raise GuardError(
                f"argument `{path}` is a {type(value).__name__}, which a graph cannot take", _PASS_TENSORS
            )


def _rebuilt(path: str, value: Any, replacements: Mapping[str, Any]) -> Any:
    """Not a closure: one that calls itself would keep the tensors alive until a garbage collection."""
    if path in replacements or (items := items_of(value)) is None:
        return replacements.get(path, value)
    return assemble(
        type(value), [(key, _rebuilt(f"{path}.{key}", item, replacements)) for key, item in items]
    )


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
