"""Operations that are traced in another form, because Inductor does better with it.

Each computes what the original does. The gate holds them to that, since it runs eager without them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MULTIPLY = (torch.mul, Tensor.mul, Tensor.__mul__)
_UNSQUEEZE = (torch.unsqueeze, Tensor.unsqueeze)


class Rewrites(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # By `id`. Each entry holds on to its key's tensor, so that no other can take that id.
        self._real_views: dict[int, tuple[Tensor, Tensor]] = {}
        self._fp8_rows: dict[tuple[int, int, float], tuple[Tensor, Tensor, Tensor]] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Collection[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if args and not kwargs:
            known = id(args[0]) in self._real_views
            if func is torch.view_as_complex:
                return self._as_complex(args[0])
            if func is torch.view_as_real and known:
                return self._as_real(args[0])
            if func in _UNSQUEEZE and args[0].is_complex():
                return self._as_complex(self._as_real(args[0]).unsqueeze(args[1] - (args[1] < 0)))
            if func in _MULTIPLY and known and getattr(args[1], "dtype", None) == args[0].dtype:
                return self._as_complex(_complex_product(*map(self._as_real, args)))
            if func is torch.nn.functional.linear and _is_fp8_per_row(args[1]):
                return self._fp8_linear(*args)
        return func(*args, **(kwargs or {}))

    def _as_real(self, tensor: Tensor) -> Tensor:
        known = self._real_views.get(id(tensor))
        return known[1] if known else torch.view_as_real(tensor.resolve_conj())

    def _as_complex(self, real: Tensor) -> Tensor:
        view = torch.view_as_complex(real)
        self._real_views[id(view)] = (view, real)
        return view

    def _fp8_linear(self, x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        """torchao's, on plain tensors. Layers with one input (q, k and v) share its quantisation."""
        floor = weight.act_quant_kwargs.hp_value_lb or 0.0
        key = (id(x), x._version, floor)
        if key not in self._fp8_rows:
            largest = torch.finfo(torch.float8_e4m3fn).max
            rows = x.reshape(-1, x.shape[-1]).float()
            scale = rows.abs().amax(-1, keepdim=True).clamp(min=floor) / largest
            self._fp8_rows[key] = (x, (rows / scale).clamp(-largest, largest).to(torch.float8_e4m3fn), scale)
        _, rows, scale = self._fp8_rows[key]
        fast = weight.mm_config.use_fast_accum
        product = torch._scaled_mm(
            rows, weight.qdata.t(), scale, weight.scale.t(), bias, out_dtype=x.dtype, use_fast_accum=fast
        )
        return product.view(*x.shape[:-1], -1)


def _complex_product(a: Tensor, b: Tensor) -> Tensor:
    """On (..., 2) tensors. Inductor fuses nothing across complex numbers, which rotary embeddings use."""
    sign = torch.arange(-1, 2, 2, device=a.device)
    return a * b[..., :1] + a.flip(-1) * (b[..., 1:] * sign)


def _is_fp8_per_row(weight: Any) -> bool:
    inputs = getattr(weight, "act_quant_kwargs", None)
    return (
        type(weight).__name__ == "Float8Tensor"
        and inputs is not None
        and (type(inputs.granularity).__name__, inputs.hp_value_ub) == ("PerRow", None)
        and weight.qdata.dtype == inputs.float8_dtype == torch.float8_e4m3fn
        and weight.scale.shape == (weight.qdata.shape[0], 1)
    )
