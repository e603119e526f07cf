"""Tensors without values, in place of the real ones.

They are all on the CPU, and only claim to be on a GPU. So a trace is the same on every machine, and can be
made in ZeroGPU's main process, which must not touch CUDA.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import attrgetter
from types import BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ...core.calls import scalar_inputs
from ...core.calls.call import is_plain
from ...core.values import LITERALS
from ...format.signature import AS_BUILT
from ...precision.schemes import is_quantized
from ..autocast import Autocast
from ..errors import Refusal
from ..reads.arguments import ArgumentLog
from ..reads.log import SPECIAL_METHODS, ReadLog
from ..reads.steps import is_opaque
from .sizes import Sizes

_CPU = torch.device("cpu")
_NATIVE = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)
_KEEP_TENSORS = "Keep those values in tensors, or move that line out of this module."
_ABOUT_THE_DEVICE: dict[str, Callable[[torch.device], object]] = {
    "device": lambda device: device,
    "is_cpu": lambda device: device.type == "cpu",
    "is_cuda": lambda device: device.type == "cuda",
    "get_device": lambda device: -1 if device.index is None else device.index,
}

_IN_THE_SIGNATURE = frozenset(
    (
        *(
            "size",
            "shape",
            "dim",
            "ndim",
            "ndimension",
            "numel",
            "nelement",
            "nbytes",
            "__len__",
            "is_same_size",
        ),
        *("dtype", "element_size", "itemsize", "is_floating_point", "is_complex", "is_signed", "result_type"),
        *(
            "layout",
            "is_nested",
            "is_sparse",
            "is_sparse_csr",
            "is_quantized",
            "is_mkldnn",
            "is_conj",
            "is_neg",
        ),
        *("is_meta", "is_mps", "is_xla", "is_xpu", "is_mtia", "has_names", "names", "requires_grad"),
        # A fake tensor answers these only if the code has made it of constants.
        *(
            "item",
            "tolist",
            "equal",
            "allclose",
            "is_nonzero",
            "__bool__",
            "__int__",
            "__float__",
            "__index__",
        ),
        *("__contains__", "__iter__", "__setitem__", "_assert_async"),
    )
)
"""What gives no tensor, and is answered for a fake as for the real one."""
_ABOUT_STRIDES = frozenset(("stride", "is_contiguous", "dim_order"))
_MAY_COPY = frozenset(("contiguous", "reshape", "reshape_as", "flatten", "ravel"))
"""Whether they return a view depends on the strides."""

OnScalar = Callable[[float], "Tensor | None"]
"""Gets each number that a tensor on the graph's device is multiplied by, and may give a tensor for it."""


class Unread:
    """Stands for an argument that the code is not expected to read, and ends the trace if it does."""

    def __init__(self, path: str, read: set[str]) -> None:
        def refuse() -> NoReturn:
            read.add(path)
            raise Refusal(f"it reads the argument `{path}`, which the graph does not take", AS_BUILT)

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

    def __init__(
        self,
        sizes: Sizes,
        device: str,
        log: ReadLog,
        arguments: ArgumentLog,
        on_scalar: OnScalar,
        autograd: bool,
        with_strides: bool,
    ) -> None:
        """Unless `with_strides`, the fake of a weight is contiguous."""
        super().__init__()
        self.reads_strides = False
        self.maybe_copies: dict[int, Tensor] = {}
        """By the address of their storage, the results that other strides could make views, or copies."""
        self.laid_out_by_a_kernel: set[int] = set()
        """The ids of the fakes whose real strides depend on the kernels that eager would choose."""
        self._with_strides = with_strides
        self._autograd = autograd
        self._arguments = arguments
        self._on_scalar = on_scalar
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

    def make(
        self,
        path: str,
        shape: Sequence[Any],
        dtype: torch.dtype,
        device: str | torch.device,
        strides: Sequence[Any] | None = None,
    ) -> Tensor:
        with without_modes(), self.mode, self._sizes.assuming_nothing():
            empty: Any = partial(torch.empty_strided, stride=strides) if strides else torch.empty
            fake: Tensor = empty(shape, dtype=dtype, device=_CPU)
            self.inputs[address(fake)] = path
        self._claim(fake, _indexed(device))
        return fake

    def of(self, tensor: Tensor) -> Tensor:
        """A quantised weight gets a plain fake, so that it gives the operations of an unquantised one."""
        if is_fake(tensor):
            self.touched.add(id(tensor))
            return tensor
        if id(tensor) not in self._of_real:
            if not self._log.is_known(tensor):
                raise Refusal("it uses a tensor that it has from where no read can follow")
            path = self._log.path(tensor)
            with without_modes():
                if not (is_plain(tensor) or is_quantized(tensor)):
                    raise Refusal(
                        f"`{path}` is a {type(tensor).__name__}, not a plain dense tensor",
                        "Use plain tensors, or a package that quantises for itself.",
                    )
                strides = tensor.stride() if self._with_strides and is_plain(tensor) else None
                fake = self.make(path, tensor.shape, tensor.dtype, self._device, strides)
            self._of_real[id(tensor)], self.weights[id(fake)] = fake, self._log.index(tensor)
        return self._of_real[id(tensor)]

    def of_weights(self) -> Collection[Tensor]:
        return self._of_real.values()

    def device(self, fake: Tensor) -> torch.device:
        return self._claims.get(id(fake), (fake, _CPU))[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with TraceFunction(None) as recorder:
            if isinstance(func, HigherOrderOperator):
                raise Refusal(
                    f"it calls `{func.name()}`, and a graph cannot hold an operator that takes functions",
                    "Use attention with a plain mask, or a custom operation.",
                )
            args, kwargs = tree_map_only(Tensor, self.of, (args, kwargs or {}))
            outer, self._is_in_a_function = self._is_in_a_function, True
            try:
                result = self._call(func, self._with_scalar_input(func, args), kwargs, recorder)
            finally:
                self._is_in_a_function = outer
            # Where eager returns the weight itself, the code may compare it or read its attributes.
            return self._log.values[self.weights[id(result)]] if id(result) in self.weights else result

    def claim_outputs(self, outputs: Sequence[Tensor], arguments: Any) -> None:
        """For an operation that came through no torch function, as those of TorchScript do."""
        if not self._is_in_a_function:
            devices = map(self.device, filter(is_fake, tree_leaves(arguments)))
            device = next((each for each in devices if each != _CPU), _CPU)
            for each in outputs:
                self._claim(each, device)

    def _with_scalar_input(self, func: Any, args: Sequence[Any]) -> Sequence[Any]:
        position = scalar_inputs.scalar_position(func, args)
        is_counted = position is not None and self.device(args[1 - position]) == self._device
        if position is not None and is_counted and (factor := self._on_scalar(args[position])) is not None:
            return scalar_inputs.replaced(args, position, factor)
        for each in args:
            self._log.variables.pin(each)
        return args

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], recorder: Any) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__set__", "requires_grad_", "detach_") and self._is_an_input(args[0]):
            raise Refusal(f"it changes `{self.inputs[address(args[0])]}`")
        if name in ("numpy", "__array__"):
            raise Refusal("it takes a tensor's values to NumPy", _KEEP_TENSORS)
        if name in ("apply_", "map_", "map2_"):  # torch would read the memory that a fake does not have
            raise Refusal("it hands a tensor's values to a Python function", _KEEP_TENSORS)
        is_setter = name == "__set__"
        if name in ("__get__", "__set__"):  # of a property
            name = func.__self__.__name__
        devices = [self.device(each) for each in tree_leaves((args, kwargs)) if is_fake(each)]
        if name in _ABOUT_THE_DEVICE:
            return _ABOUT_THE_DEVICE[name](devices[0]) if devices else func(*args, **kwargs)
        if name == "requires_grad" and not is_setter and (found := self._requires_grad(args[0])) is not None:
            return found

        device = self._destination(name, args, kwargs) or next(
            (each for each in devices if each != _CPU), _CPU
        )
        if name in ("cpu", "cuda"):
            result = args[0]
        else:
            args = [_CPU if name == "to" and isinstance(each, str | torch.device) else each for each in args]
            kwargs |= {"device": _CPU} if "device" in kwargs else {}
            kwargs.pop("pin_memory", None)
            layout = self._sizes.assuming_nothing() if name == "contiguous" else nullcontext()
            observer = None if self._stays_in_torch(func, (args, kwargs)) else recorder
            with _autocast_as_on(device), layout, TraceFunction(observer):
                result = func(*args, **kwargs)
        if name in ("to", "type_as", "cpu", "cuda", "as_tensor") and self._is_elsewhere(result, device):
            result = result.clone()
        for each in (made := list(filter(is_fake, tree_leaves(result)))):
            self._claim(each, device)
        if made and (name in _MAY_COPY or "memory_format" in kwargs):
            self.maybe_copies[address(made[0])] = made[0]
        elif devices and not made and not is_setter and result is not NotImplemented:
            self._require_answer(func, name, args)
        return result

    def _stays_in_torch(self, func: Any, arguments: Any) -> bool:
        """Whether it cannot run any of the program's code. Saved tensors and dispatch modes have hooks."""
        packs = self._autograd and torch._C._autograd._top_saved_tensors_default_hooks(True)
        has_hooks = packs or torch._C._len_torch_dispatch_stack() > 1
        return type(func) in _NATIVE and not has_hooks and _is_inert(arguments)

    def _require_answer(self, func: Any, name: str, args: Sequence[Any]) -> None:
        """For a function that has taken a tensor, and has given none."""
        if name in _ABOUT_STRIDES and id(args[0]) not in self.laid_out_by_a_kernel:
            self.reads_strides = True
        elif name in _ABOUT_STRIDES:
            raise Refusal("it reads the strides of a tensor that eager's choice of kernel lays out")
        elif name not in _IN_THE_SIGNATURE and not is_opaque(type(func)):  # an operator is in the operations
            raise Refusal(f"it uses a tensor's `{name}`, which a trace cannot know", _KEEP_TENSORS)

    def _requires_grad(self, fake: Tensor) -> bool | None:
        """None if the fake's own answer is eager's."""
        if id(fake) in self.weights:
            weight = self._log.values[self.weights[id(fake)]]
            with without_modes():
                return bool(
                    self._log.result(weight, _requires_grad, f"{self._log.path(weight)}.requires_grad")
                )
        if self._arguments.path(fake):
            self._arguments.needs_no_gradient(fake)
        elif not self._autograd and address(fake) in self.inputs:
            raise Refusal("it asks whether a view of an argument or of a weight requires a gradient")
        return None

    def _is_an_input(self, fake: Tensor) -> bool:
        return id(fake) in self.weights or bool(self._arguments.path(fake))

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


_requires_grad = attrgetter("requires_grad")


def _is_inert(value: Any) -> bool:
    """Whether native code can use it without calling a method of the program."""
    if (cls := type(value)) is slice:
        return _is_inert((value.start, value.stop, value.step))
    if cls in (tuple, list, dict, torch.Size):
        return all(map(_is_inert, value.values() if cls is dict else value))
    return cls in LITERALS or cls in (FakeTensor, _Claiming, torch.SymInt)


def address(fake: Tensor) -> int:
    """The address of its storage."""
    with torch._C.DisableTorchFunction():
        return int(fake.untyped_storage()._cdata)


def is_fake(value: object) -> bool:
    return issubclass(type(value), FakeTensor)


class TraceFunction:
    """Sets Python's trace function for a while. `contextlib` would be traced like the model's code.

    From Python 3.12 each change is slow, since all the code on the stack is instrumented again.
    """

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
    before = Autocast.on("cpu")
    (Autocast.on("cuda") if device.type == "cuda" else before).set_on("cpu")
    try:
        yield
    finally:
        before.set_on("cpu")
