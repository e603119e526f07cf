"""Operations that are traced in another form, because Inductor does better with it.

Each computes what the original does. The gate holds them to that, since it runs eager without them.
A rewrite may look back at how its argument was made. What it makes unnecessary is dropped as dead code.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_FP8 = torch.float8_e4m3fn
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


@dataclass(frozen=True)
class _Origin:
    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    index: int
    """Among the operation's results."""
    tensors: list[Tensor]
    """The result and the arguments. Holding them keeps their ids from being used again."""
    versions: list[int]


class Rewrites(TorchFunctionMode):
    """The method `_rewrite_x` gets each call of the function `x`, and returns None to leave it as it is."""

    def __init__(self) -> None:
        super().__init__()
        self._origins: dict[int, _Origin] = {}
        self._fp8_rows: dict[tuple[int, int, float], tuple[Tensor, Tensor, Tensor]] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Collection[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        is_in_place = getattr(func, "__name__", "") == f"{name}_" or "out" in kwargs
        rewrite = getattr(self, f"_rewrite_{name}", None) if args and not is_in_place else None
        result = rewrite(*args, **kwargs) if rewrite else None
        if result is None:
            result = func(*args, **kwargs)
        if name in ("linear", "gelu", "cat", "view_as_complex", "unbind", "neg") and not is_in_place:
            self._remember(result, name, args, kwargs)
        return result

    def _remember(self, result: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        for index, each in enumerate(result if isinstance(result, tuple) else [result]):
            tensors = [each, *(leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor))]
            self._origins[id(each)] = _Origin(name, args, kwargs, index, tensors, _versions(tensors))

    def _origin(self, tensor: Any, name: str) -> _Origin | None:
        """The call of `name` that made `tensor`, if nothing has been changed in place since."""
        origin = self._origins.get(id(tensor))
        return (
            origin
            if origin and origin.name == name and origin.versions == _versions(origin.tensors)
            else None
        )

    # Rotary embeddings. Inductor fuses nothing across complex numbers, and little across a `stack`.

    def _rewrite_view_as_real(self, x: Tensor) -> Tensor | None:
        origin = self._origin(x, "view_as_complex")
        return origin.args[0] if origin else None

    def _rewrite_unsqueeze(self, x: Tensor, dim: int) -> Tensor | None:
        return self._complex(self._real(x).unsqueeze(dim - (dim < 0))) if x.is_complex() else None

    def _rewrite_mul(self, x: Any, other: Any) -> Tensor | None:
        if not self._origin(x, "view_as_complex") or getattr(other, "dtype", None) != x.dtype:
            return None
        a, b = self._real(x), self._real(other)
        return self._complex(a * b[..., :1] + _quarter_turn(a) * b[..., 1:])

    def _rewrite_stack(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
        """`stack([-imaginary, real], -1)`"""
        negation = self._origin(tensors[0], "neg") if len(tensors) == 2 and dim == -1 else None
        if not negation:
            return None
        imaginary, real = self._origin(negation.args[0], "unbind"), self._origin(tensors[1], "unbind")
        if not (
            imaginary and real and imaginary.args is real.args and (real.index, imaginary.index) == (0, 1)
        ):
            return None
        pairs, *dims = real.args
        return _quarter_turn(pairs) if dims == [-1] and pairs.shape[-1] == 2 else None

    def _real(self, x: Tensor) -> Tensor:
        known = self._rewrite_view_as_real(x)
        return torch.view_as_real(x.resolve_conj()) if known is None else known

    def _complex(self, pairs: Tensor) -> Tensor:
        self._remember(view := torch.view_as_complex(pairs), "view_as_complex", (pairs,), {})
        return view

    # Linear layers

    def _rewrite_gelu(self, x: Tensor, approximate: str = "none") -> Tensor | None:
        """cuBLAS applies this GELU as it writes the product, which saves a pass over the widest tensor."""
        origin = self._origin(x, "linear")
        if not (origin and len(origin.args) == 3 and approximate == "tanh" and _is_half_on_gpu(x)):
            return None
        rows, weight, bias = origin.args
        weight = _dequantized(weight) if _is_int8_per_row(weight) else weight
        if bias is None or _is_quantized(weight) or not rows.dtype == weight.dtype == bias.dtype == x.dtype:
            return None
        return torch._addmm_activation(
            bias, rows.reshape(-1, rows.shape[-1]), weight.t(), use_gelu=True
        ).view(x.shape)

    def _rewrite_dropout(self, x: Tensor, *_: Any, training: bool = True, **__: Any) -> Tensor | None:
        """Switched off, it would only hide where its input came from."""
        return None if training else x

    def _rewrite_linear(self, x: Tensor, weight: Any = None, bias: Tensor | None = None) -> Tensor | None:
        """A product with a concatenation is the sum of the products with its parts, which need no copying."""
        parts = self._parts(x)
        if _is_int8_per_row(weight):
            # Left to torchao, Inductor picks a kernel for single rows, which is 300 times slower on a video.
            return F.linear(x, _dequantized(weight), bias)
        if _is_fp8_per_row(weight):
            multiply = self._fp8_product
        elif len(parts) > 1 and not _is_quantized(weight):
            multiply = _product
        else:
            return None
        start, total = 0, None
        for part in parts:
            product = multiply(
                part, weight, slice(start, start := start + part.shape[-1]), bias if total is None else None
            )
            total = product if total is None else total + product
        return total

    def _parts(self, x: Tensor) -> Sequence[Tensor]:
        origin = self._origin(x, "cat")
        if origin and _is_half_on_gpu(x) and (*origin.args, origin.kwargs.get("dim"))[1] in (-1, x.ndim - 1):
            parts: Sequence[Tensor] = origin.args[0]
            widths = [part.shape[-1] for part in parts if part.dtype == x.dtype]
            if len(widths) == len(parts) and all(
                isinstance(each, int) and each >= 1024 and each % 16 == 0 for each in widths
            ):
                return parts
        return [x]

    def _fp8_product(self, x: Tensor, weight: Any, columns: slice, bias: Tensor | None) -> Tensor:
        """torchao's, on plain tensors. Layers with one input (q, k and v) share its quantisation."""
        floor = weight.act_quant_kwargs.hp_value_lb or 0.0
        key = (id(x), x._version, floor)
        if key not in self._fp8_rows:
            largest = torch.finfo(_FP8).max
            rows, ceiling = self._rows_and_ceiling(x)
            scale = ceiling.clamp(min=floor) / largest
            self._fp8_rows[key] = (x, (rows * scale.reciprocal()).clamp(-largest, largest).to(_FP8), scale)
        _, rows, scale = self._fp8_rows[key]
        product = torch._scaled_mm(
            rows,
            weight.qdata[:, columns].t(),
            scale,
            weight.scale.t(),
            bias,
            out_dtype=x.dtype,
            use_fast_accum=weight.mm_config.use_fast_accum,
        )
        return product.view(*x.shape[:-1], -1)

    def _rows_and_ceiling(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`x` as float32 rows, and for each a number that none of its magnitudes exceeds."""
        gelu = self._origin(x, "gelu")
        if not gelu or gelu.kwargs.get("approximate") != "tanh":
            rows = x.reshape(-1, x.shape[-1]).float()
            return rows, rows.abs().amax(-1, keepdim=True)
        # GELU lies between -0.171 and its input, so the pass for the maximum need not compute it. The
        # other pass does, as a sigmoid, which a GPU has an instruction for.
        before = gelu.args[0].reshape(-1, x.shape[-1]).float()
        rows = before * torch.sigmoid(before * (_GELU_SLOPE + _GELU_SLOPE * 0.044715 * before * before))
        return rows, before.amax(-1, keepdim=True).clamp(min=0.171)


def _product(x: Tensor, weight: Tensor, columns: slice, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight[:, columns], bias)


def _dequantized(weight: Any) -> Tensor:
    dense: Tensor = (weight.qdata * weight.scale.float()).to(weight.dtype)
    return dense


def _quarter_turn(pairs: Tensor) -> Tensor:
    """(a, b) to (-b, a), along the last dim."""
    return pairs.flip(-1) * torch.arange(-1, 2, 2, device=pairs.device)


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]


def _is_half_on_gpu(x: Tensor) -> bool:
    return x.is_cuda and x.dtype in (torch.bfloat16, torch.float16) and not x.requires_grad


def _is_quantized(weight: Any) -> bool:
    return type(weight).__module__.startswith("torchao.")


def _is_int8_per_row(weight: Any) -> bool:
    return (
        type(weight).__name__ == "Int8Tensor"
        and weight.act_quant_kwargs is None
        and getattr(weight, "act_pre_scale", None) is None
        and weight.scale.shape == (weight.qdata.shape[0], 1)
    )


def _is_fp8_per_row(weight: Any) -> bool:
    inputs = getattr(weight, "act_quant_kwargs", None)
    return (
        type(weight).__name__ == "Float8Tensor"
        and inputs is not None
        and (type(inputs.granularity).__name__, inputs.hp_value_ub) == ("PerRow", None)
        and weight.qdata.dtype == inputs.float8_dtype == _FP8
        and weight.scale.shape == (weight.qdata.shape[0], 1)
    )
