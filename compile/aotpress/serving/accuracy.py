"""How far a graph's outputs may be from eager's. The gate and the guard share this one rule."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import GateError
from ..manifest import Check
from .calls import Call, split_output
from .structure import Structure, stock_forward

FLOAT32_BOUND = 1e-4
"""Of the update's norm."""
ROUNDING_FLOOR = 4 * torch.finfo(torch.float32).eps
"""Of the output's norm."""
HALF_PRECISION_FACTOR = 2.0
"""Times eager's own distance from a float32 run."""

_HALF = (torch.bfloat16, torch.float16)


def compare(probe: str, module: nn.Module, call: Call, compiled: Callable[..., Any]) -> list[Check]:
    """Run `call` through `compiled` and through the module's own `forward`, and measure each output.

    Raises GateError where there is nothing to measure: another layout, shape or dtype, or no finite number.
    """
    with torch.no_grad(), exact_float32():
        layout, eager = split_output(call.mapped(torch.clone).run(stock_forward(module)))
        actual_layout, actual = split_output(call.mapped(torch.clone).run(compiled))
        if actual_layout != layout:
            raise GateError(f"{probe}: the graph's result is not laid out like eager's")
        precise = _float32_run(module, call)

    checks = []
    for path, expected in eager.items():
        _require_alike(f"{probe}, {path}", actual[path], expected)
        checks.append(_measure(probe, path, call, actual[path], expected, precise.get(path)))
    return checks


@contextmanager
def exact_float32() -> Iterator[None]:
    """TF32 rounds to 1e-3, differently for each kernel, which would drown the float32 bound."""
    backends: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.cudnn)
    before = [backend.allow_tf32 for backend in backends]
    for backend in backends:
        backend.allow_tf32 = False
    try:
        yield
    finally:
        for backend, allowed in zip(backends, before, strict=True):
            backend.allow_tf32 = allowed


def _float32_run(module: nn.Module, call: Call) -> dict[str, Tensor]:
    """The outputs of a float32 twin of the module; nothing if it computes in float32 anyway."""
    weights = Structure(module).tensors
    if not call.autocast and not any(tensor.dtype in _HALF for tensor in (*weights, *call.tensors.values())):
        return {}
    twin = copy.deepcopy(module, {id(tensor): _widened(tensor) for tensor in weights})
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        result = call.mapped(_widened).without_autocast().run(stock_forward(twin))
    return split_output(result)[1]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALF else tensor.clone()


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
    size = _norm(reference)
    # A residual stream passes most of its input through, which makes any error look small beside it.
    streams = (
        each for each in call.tensors.values() if (each.shape, each.device) == (eager.shape, eager.device)
    )
    update = min([size, *(_norm(reference, stream) for stream in streams)])

    bound = 0.0  # whole numbers must be equal
    if eager.is_floating_point() or eager.is_complex():
        bound = FLOAT32_BOUND * update + ROUNDING_FLOOR * size
        if precise is not None:
            # With few elements eager can be lucky, so one element's rounding is always allowed.
            luck = torch.finfo(eager.dtype).eps * size / math.sqrt(max(eager.numel(), 1))
            bound = max(bound, HALF_PRECISION_FACTOR * _norm(eager, precise) + luck)
    if not math.isfinite(bound):
        raise GateError(f"{probe}, {path}: the float32 run returns NaN or infinity")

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
