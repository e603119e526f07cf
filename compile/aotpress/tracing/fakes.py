"""Tensors without values, in place of the real ones.

They are all on the CPU, and only claim to be on a GPU. So a trace is the same on every machine, and can be
made in ZeroGPU's main process, which must not touch CUDA.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ..core import factors
from ..core.calls import is_plain
from ..quantization import is_quantized
from .errors import Refusal
from .sizes import Sizes
from .state import SPECIAL_METHODS, ReadLog

FROM_A_CACHE = "a cached tensor"
"""The path of a tensor that no read has found."""

_CPU = torch.device("cpu")
_ABOUT_THE_DEVICE: dict[str, Callable[[torch.device], object]] = {
    "device": lambda device: device,
    "is_cpu": lambda device: device.type == "cpu",
    "is_cuda": lambda device: device.type == "cuda",
    "get_device": lambda device: -1 if device.index is None else device.index,
}

OnFactor = Callable[[float], "Tensor | None"]
"""Gets each number that a tensor on the graph's device is multiplied by, and may give a tensor for it."""


class Unread:
    """Stands for an argument that the code is not expected to read, and ends the trace if it does."""

    def __init__(self, path: str, read: set[str]) -> None:
        def refuse() -> NoReturn:
            read.add(path)
            raise Refusal(f"it reads the argument `{path}`, which the graph does not take")

        object.__setattr__(self, "refuse", refuse)

    def __getattribute__(self, name: str) -> Any:
        refuse = object.__getattribute__(self, "refuse")
        return refuse if name == "refuse" else refuse()


for _name in SPECIAL_METHODS - {"__getattribute__", "__get__", "__set__"}:
    setattr(Unread, _name, lambda self, *_, **__: self.refuse())


class _Claiming(FakeTensor):
    """A fake tensor answers this one question by itself, and would not ask the mode."""

    @property  # type: ignore[misc]
    def device(self) -> torch.device:  # type: ignore[override]
        return Tensor.device.__get__(self) if torch._C._is_torch_function_mode_enabled() else super().device


class Fakes(TorchFunctionMode):
    """Gives each torch function fake tensors for real ones, and notes the devices that they claim."""

    def __init__(self, sizes: Sizes, device: str, log: ReadLog, on_factor: OnFactor, autograd: bool) -> None:
        super().__init__()
        self._on_factor = on_factor
        self.mode = FakeTensorMode(shape_env=sizes.shape_env)
        # It halves a trace with autograd, whose sizes are fixed. Without autograd, composite operations
        # arrive whole, and the cache would forget that some of them return a view.
        self.mode.cache_enabled = autograd
        self.weights: dict[int, int] = {}
        """From the id of a fake to the index of the read that found its real tensor."""
        self.inputs: dict[int, str] = {}
        """From the address of the storage of an argument or a weight to its path."""
        self.touched: set[int] = set()
        self._sizes = sizes
        self._log = log
        self._device = _indexed(device)
        self._of_real: dict[int, Tensor] = {}
        self._claims: dict[int, tuple[Tensor, torch.device]] = {}
        self._is_in_a_function = False

    def make(self, path: str, shape: Sequence[Any], dtype: torch.dtype, device: str | torch.device) -> Tensor:
        with without_modes(), self.mode, self._sizes.assuming_nothing():
            fake = torch.empty(shape, dtype=dtype, device=_CPU)
            self.inputs[fake.untyped_storage()._cdata] = path
        self._claim(fake, _indexed(device))
        return fake

    def of(self, tensor: Tensor) -> Tensor:
        """A quantised weight gets a plain fake, so that it gives the operations of an unquantised one."""
        if is_fake(tensor):
            self.touched.add(id(tensor))
            return tensor
        if id(tensor) not in self._of_real:
            if self._log.index(tensor) is None:
                self._log.root(tensor, FROM_A_CACHE)
                self._log.pin_module()
            path = self._log.path(tensor)
            with without_modes():
                if not (is_plain(tensor) or is_quantized(tensor)):
                    raise Refusal(f"`{path}` is a {type(tensor).__name__}, not a plain dense tensor")
                fake = self._of_real[id(tensor)] = self.make(path, tensor.shape, tensor.dtype, self._device)
            self.weights[id(fake)] = self._log.index(tensor) or 0
        return self._of_real[id(tensor)]

    def device(self, fake: Tensor) -> torch.device:
        return self._claims.get(id(fake), (fake, _CPU))[1]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Collection[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with TraceFunction(None) as recorder:
            if isinstance(func, HigherOrderOperator):
                raise Refusal(
                    f"it calls `{func.name()}`, and a graph cannot hold an operator that takes functions"
                )
            args, kwargs = tree_map_only(Tensor, self.of, (args, kwargs or {}))
            outer, self._is_in_a_function = self._is_in_a_function, True
            try:
                return self._call(func, self._with_factor(func, args), kwargs, recorder)
            finally:
                self._is_in_a_function = outer

    def claim_outputs(self, outputs: Sequence[Tensor], arguments: Any) -> None:
        """Of an operation that came through no torch function, as those of TorchScript do."""
        if not self._is_in_a_function:
            devices = map(self.device, filter(is_fake, tree_leaves(arguments)))
            device = next((each for each in devices if each != _CPU), _CPU)
            for each in outputs:
                self._claim(each, device)

    def _with_factor(self, func: Any, args: Sequence[Any]) -> Sequence[Any]:
        position = factors.factor_position(func, args)
        if position is None or self.device(args[1 - position]) != self._device:
            return args
        factor = self._on_factor(args[position])
        return args if factor is None else factors.replaced(args, position, factor)

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], recorder: Any) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):  # of a property
            if name == "__set__" and id(args[0]) in self.weights:
                raise Refusal(f"it changes `{self._log.steps[self.weights[id(args[0])]].path}`")
            name = func.__self__.__name__
        devices = [self.device(each) for each in tree_leaves((args, kwargs)) if is_fake(each)]
        if name in _ABOUT_THE_DEVICE:
            return _ABOUT_THE_DEVICE[name](devices[0]) if devices else func(*args, **kwargs)

        device = self._destination(name, args, kwargs) or next(
            (each for each in devices if each != _CPU), _CPU
        )
        if name in ("cpu", "cuda"):
            result = args[0]
        else:
            args = [_CPU if name == "to" and isinstance(each, str | torch.device) else each for each in args]
            kwargs |= {"device": _CPU} if "device" in kwargs else {}
            kwargs.pop("pin_memory", None)
            layout = self._sizes.assuming_nothing() if name.endswith("contiguous") else nullcontext()
            with _autocast_as_on(device), layout, TraceFunction(recorder):
                result = func(*args, **kwargs)
        if name in ("to", "type_as", "cpu", "cuda", "as_tensor") and self._is_elsewhere(result, device):
            result = result.clone()
        for each in filter(is_fake, tree_leaves(result)):
            self._claim(each, device)
        return result

    def _claim(self, fake: Tensor, device: torch.device) -> None:
        if self._claims.setdefault(id(fake), (fake, device))[1] != _CPU:
            fake.__class__ = _Claiming

    def _is_elsewhere(self, result: object, device: torch.device) -> bool:
        return id(result) in self._claims and self._claims[id(result)][1] != device

    def _destination(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.device | None:
        """The device that a call names."""
        given = [kwargs.get("device"), *(args[1:2] if name in ("to", "type_as") else ())]
        for each in [name] if name in ("cpu", "cuda") else given:
            if isinstance(each, Tensor | str | torch.device):
                return self.device(each) if isinstance(each, Tensor) else _indexed(each)
        return None


def is_fake(value: object) -> bool:
    return issubclass(type(value), FakeTensor)


class TraceFunction:
    """Sets Python's trace function for a while. `contextlib` would be traced like the model's code."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __enter__(self) -> Any:
        self._previous = sys.gettrace()
        sys.settrace(self._function)
        return self._previous

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._previous)


@contextmanager
def without_modes() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def _indexed(device: str | torch.device) -> torch.device:
    kind = str(device).partition(":")[0]
    return _CPU if kind == "cpu" else torch.device(kind, 0)


@contextmanager
def _autocast_as_on(device: torch.device) -> Iterator[None]:
    def state(kind: str) -> tuple[bool, torch.dtype]:
        return torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)

    def switch(enabled: bool, dtype: torch.dtype) -> None:
        torch.set_autocast_enabled("cpu", enabled)
        torch.set_autocast_dtype("cpu", dtype)

    before = state("cpu")
    switch(*state("cuda") if device.type == "cuda" else before)
    try:
        yield
    finally:
        switch(*before)
