"""How far a graph's outputs may be from eager's. The gate and the guard share this one rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import GateError
from ..format.graph import Check
from ..precision import schemes
from ..precision.rounding import rounded_activations
from . import aliasing
from .calls.call import DEVICES, Call, autocast
from .calls.outputs import split_output
from .modules.forward import original_forward
from .modules.structure import Structure

FLOAT32_BOUND = 1e-4
"""The tolerance, relative to the norm of output minus input."""
ROUNDING_FLOOR = 4 * torch.finfo(torch.float32).eps
"""A further tolerance, relative to the norm of the output."""
EAGER_ERROR_FACTOR = 2.0
"""Times eager's own distance from a run in higher precision."""

_HALF = (torch.bfloat16, torch.float16)
_WIDER = {
    torch.float32: dict.fromkeys(_HALF, torch.float32),
    torch.float64: dict.fromkeys((*_HALF, torch.float32), torch.float64)
    | {torch.complex64: torch.complex128},
}
_CASTS: dict[Any, torch.dtype] = {
    Tensor.half: torch.float16,
    Tensor.bfloat16: torch.bfloat16,
    Tensor.float: torch.float32,
}


def compare(
    probe: str,
    module: nn.Module,
    call: Call,
    compiled: Callable[..., Any],
    captured: Mapping[str, Tensor] | None = None,
    rounding: Callable[[], AbstractContextManager[Any]] = nullcontext,
    any_order: Collection[int] | None = None,
) -> list[Check]:
    """Run `call` through `compiled` and through the module's own `forward`, and measure each output.

    `captured` is what the module returned for this call earlier, and has to be within the bound as well.
    Eager runs under `rounding`, for a precision that the graph has and the module's weights do not bring.
    Raises GateError if it is not, and where there is nothing to measure: another layout, shape or dtype, or
    no finite number. An output may share memory only where eager's does. With `any_order`, it has to
    share just as eager's does, and have its strides. At those indices, its dims may lie in another order.
    """
    with torch.no_grad(), without_tf32():
        # First, since it takes the most memory.
        precise = in_float32(module, call) if _is_in_half(module, call) else {}
        with rounding(), rounded_activations(module):
            layout, eager = split_output((theirs := call.mapped(torch.clone)).run(original_forward(module)))
        actual_layout, actual = split_output((ours := call.mapped(torch.clone)).run(compiled))
        if actual_layout != layout:
            raise GateError(f"{probe}: the graph's result is not laid out like eager's")
        in_float64 = cache(partial(_float64_run, module, call))

        def judged(path: str, tensor: Tensor) -> Check:
            check = _measure(probe, path, call, tensor, eager[path], precise.get(path))
            if check.passed or precise or path not in in_float64():
                return check
            check = _measure(probe, path, call, tensor, eager[path], in_float64()[path])
            return check.model_copy(update={"reference": "float64"})

        for path, expected in eager.items():
            _require_alike(f"{probe}, {path}", actual[path], expected)
        weights = dict(Structure(module).bindings.items())
        if difference := aliasing.difference(
            actual, ours.tensors | weights, eager, theirs.tensors | weights, any_order
        ):
            raise GateError(f"{probe}, {difference}")
        checks = [judged(path, actual[path]) for path in eager]
        for path, then in (captured or {}).items():
            if path not in eager or then.shape != eager[path].shape or not judged(path, then).passed:
                raise GateError(
                    f"{probe}, {path}: the module returned something else when the example made this call. "
                    "It reads state that the example changes, and has to get that as an argument"
                )
    return checks


@contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 rounds to 1e-3, differently for each kernel, which is far above the float32 bound.

    torch has two sets of switches for it, and refuses to read the older one while they disagree.
    """
    backends: Any = torch.backends
    matmul, cudnn, mkldnn = backends.cuda.matmul, backends.cudnn, backends.mkldnn
    parts = (getattr(each, name, None) for each in (cudnn, mkldnn) for name in ("conv", "rnn", "matmul"))
    newer: list[Any] = [each for each in (matmul, *parts) if hasattr(each, "fp32_precision")]
    with ExitStack() as stack:
        for each in newer:
            stack.callback(setattr, each, "fp32_precision", each.fp32_precision)
        for backend, default in ((matmul, False), (cudnn, True)):
            try:
                stack.callback(setattr, backend, "allow_tf32", backend.allow_tf32)
            except RuntimeError:
                stack.callback(setattr, backend, "allow_tf32", default)
            backend.allow_tf32 = False
        for each in newer:
            each.fp32_precision = "ieee"
        yield


def distance(module: nn.Module, call: Call, outputs: Any) -> float:
    """The largest error of `outputs`, against what the module computes for `call` now."""
    with torch.no_grad():
        expected = split_output(call.mapped(torch.clone).run(original_forward(module)))[1]
    actual = split_output(outputs)[1]
    return max(_measure("", path, call, actual[path], expected[path], None).error for path in expected)


def in_float32(module: nn.Module, call: Call) -> dict[str, Tensor]:
    """The module's outputs, with all that is in half precision or quantised widened."""
    return _widened_run(module, call, torch.float32)


def _is_in_half(module: nn.Module, call: Call) -> bool:
    bindings = Structure(module).bindings
    tensors = (*bindings.tensors, *bindings.quantized, *call.tensors.values())
    return bool(call.autocast) or any(tensor.dtype in _HALF for tensor in tensors)


def _float64_run(module: nn.Module, call: Call) -> dict[str, Tensor]:
    """Nothing, if the module has an operation that cannot be widened."""
    try:
        outputs = _widened_run(module, call, torch.float64)
    except (RuntimeError, TypeError):
        return {}
    return {path: each for path, each in outputs.items() if each.dtype in _WIDER[torch.float64].values()}


def _widened_run(module: nn.Module, call: Call, dtype: torch.dtype) -> dict[str, Tensor]:
    mode = _Widening(_WIDER[dtype])
    widened = call.mapped(lambda tensor: tensor.to(mode.widened(tensor.dtype), copy=True))
    with autocast(dict.fromkeys(DEVICES)), mode:
        return split_output(widened.without_autocast().run(original_forward(module)))[1]


class _Widening(TorchFunctionMode):
    """Widens each weight as it is used. A float32 copy of a whole transformer would not fit the GPU."""

    def __init__(self, wider: Mapping[torch.dtype, torch.dtype]) -> None:
        super().__init__()
        self._wider = wider

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CASTS and _CASTS[func] in self._wider:
            return self.widened(args[0]).to(self._wider[_CASTS[func]])
        keywords = {key: self.widened(each) for key, each in (kwargs or {}).items()}
        result = func(*map(self.widened, args), **keywords)
        return self.widened(result) if isinstance(result, Tensor) else result

    def widened(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self.widened, value))
        if schemes.is_quantized(value) and isinstance(value, Tensor):
            value = schemes.reference(value)
        if isinstance(value, Tensor) and value.dtype in self._wider:
            return value.to(self._wider[value.dtype])
        return self._wider.get(value, value) if isinstance(value, torch.dtype) else value


def _require_alike(label: str, actual: Tensor, expected: Tensor) -> None:
    found, wanted = ((list(each.shape), each.dtype, each.device) for each in (actual, expected))
    if found != wanted:
        raise GateError(f"{label}: the graph returns {found}, and eager {wanted}")
    for who, tensor in (("eager", expected), ("the graph", actual)):
        if not tensor.isfinite().all():
            raise GateError(f"{label}: {who} returns NaN or infinity")


def _measure(
    probe: str, path: str, call: Call, actual: Tensor, eager: Tensor, precise: Tensor | None
) -> Check:
    reference = eager if precise is None else precise
    size = _norm(reference := _wide(reference))
    # A residual stream passes most of its input through, which makes any error look small beside it.
    streams = (
        each for each in call.tensors.values() if (each.shape, each.device) == (eager.shape, eager.device)
    )
    update = min([size, *(_norm(reference, stream) for stream in streams)])

    bound = 0.0  # integers must be equal
    if eager.is_floating_point() or eager.is_complex():
        bound = FLOAT32_BOUND * update + ROUNDING_FLOOR * size
        if precise is not None:
            # With few elements eager's error can be zero by chance, so one rounding is always allowed.
            one_rounding = torch.finfo(eager.dtype).eps * size / math.sqrt(max(eager.numel(), 1))
            bound = max(bound, EAGER_ERROR_FACTOR * _norm(eager, precise) + one_rounding)
    if not math.isfinite(bound):
        raise GateError(f"{probe}, {path}: the run in higher precision returns NaN or infinity")

    scale = update or size or 1.0
    return Check(
        probe=probe,
        output=path,
        maxdiff=float((_wide(actual) - _wide(eager)).abs().max()) if eager.numel() else 0.0,
        error=_norm(actual, reference) / scale,
        bound=bound / scale,
        reference="eager" if precise is None else "float32",
    )


def _norm(tensor: Tensor, minus: Tensor | None = None) -> float:
    return float(torch.linalg.vector_norm(_wide(tensor) if minus is None else _wide(tensor) - _wide(minus)))


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
