"""The self-test's checks inside the GPU call. Each compares a result with plain PyTorch in float32."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..building.checks.doctor import Finding
from ..building.package import build
from ..compiler.passes import switched_on
from ..compiler.passes.base import PassContext
from ..compiler.passes.manager import PassManager
from ..compiler.verify.gate import loaded
from ..config import validated
from ..environment import Environment, detect
from ..errors import GateError, summary
from ..events import Event, Log
from ..kernels.attention.calls import Attention
from ..kernels.attention.sparsity import Sparsity
from ..precision.apply import quantize
from ..precision.attention import BACKENDS, backend
from ..precision.attention.base import AttentionBackend, SparseBackend
from ..precision.plan import PrecisionPlan
from ..precision.schemes.fp8 import Fp8
from ..sources.base import LiveWorkload
from ..store.graphs import GraphCache

_BFLOAT16_BOUND = 2**-7
"""Twice the relative error of one rounding."""
_FP8_BOUND = 2**-4
_CURE = "Builds that use this would fail here. Please send us this report."


def run_checks(log: Log) -> list[Finding]:
    began, environment = time.perf_counter(), detect()
    findings = [Finding("worker", f"{environment.variant} ({environment.hardware})")]
    checks: dict[str, Callable[[], str]] = {"compile and load": lambda: _compile_and_load(environment, log)}
    if not environment.cuda:
        cure = "Run the self-test on a GPU to check the Triton kernels, FP8 and cuDNN attention."
        findings.append(Finding("GPU", "The worker has none", cure))
    elif environment.has_bfloat16:
        checks |= {
            "norm and rotary kernel": _rms_norm_rotary,
            "LoRA kernel": _add_lora,
            "cuDNN attention": _cudnn_attention,
        }
    if Fp8().runs_on(environment):
        checks |= {
            "FP8 quantisation kernel": _fp8_quantization,
            "FP8 matmul": lambda: _fp8_matmul(environment),
        }
    elif environment.cuda:
        findings.append(Finding("FP8", f"Not checked, since {environment.architecture} has none"))

    for each in map(backend, BACKENDS):
        if each.runs_on(environment) and isinstance(each, SparseBackend):
            checks[f"sparse {each.label} kernel"] = partial(_sparse_attention, each, environment)
        elif each.runs_on(environment):
            checks[f"{each.label} kernel"] = partial(_attention, each, environment)
    for topic, check in checks.items():
        torch.manual_seed(0)
        try:
            with log.stage(f"check {topic}"), torch.no_grad():
                findings.append(Finding(topic, check()))
        except Exception as error:  # noqa: BLE001  The report is for whatever went wrong.
            log.traceback(error)
            findings.append(Finding(topic, summary(error).rstrip("."), _CURE))
    return [*findings, Finding("GPU call", f"{time.perf_counter() - began:.1f} s")]


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(64), nn.Linear(64, 64)

    def forward(self, x: Tensor) -> Tensor:
        return x + F.silu(self.linear(self.norm(x)))


def _compile_and_load(environment: Environment, log: Log) -> str:
    """Through the gate and the loader, like any build."""

    def relay(event: Event) -> None:
        if event.kind not in ("info", "check", "warning"):  # the speed of so small a block means nothing
            log.add(event)

    model = nn.Sequential(_Block()).to(environment.device).eval()
    small, between, large = (torch.randn(tokens, 64, device=environment.device) for tokens in (8, 21, 32))
    config = validated({"name": log.name, "targets": ["0"]}, log.name)
    workload = LiveWorkload(model, [lambda: model(small), lambda: model(large)])
    with tempfile.TemporaryDirectory() as folder:
        quiet, cache = Log(log.name, relay), GraphCache.cold()
        package = build(workload, config, config.build_key(), environment, Path(folder), cache, quiet)
        with loaded(model, package, Path(folder), strict=True):
            compiled = model(between)
    needs = ", ".join(package.graphs[0].needs)
    return f"{_compared(compiled, model(between), package.graphs[0].checks[0].bound)}; needs {needs}"


def _rms_norm_rotary() -> str:
    from ..kernels.norm_rotary import rms_norm_rotary  # needs Triton, which only a GPU's torch brings

    x, weight = _noise(2, 77, 24, 128), 1 + _noise(128) / 4
    turns = torch.polar(torch.ones(77, 64, device=x.device), _noise(77, 64).float())
    normed = F.rms_norm(x.float(), (128,), weight.float(), 1e-6)
    expected = torch.view_as_real(torch.view_as_complex(normed.unflatten(-1, (64, 2))) * turns[:, None])
    by_pair = torch.view_as_real(turns).flatten(1)
    cos, sin = (each.repeat_interleave(2, dim=1) for each in (turns.real, turns.imag))
    actual = rms_norm_rotary([x, x], [weight, weight], [1e-6, 1e-6], [by_pair, cos], [None, sin])
    return _compared(actual, expected.flatten(3).repeat(1, 2, 1, 1), _BFLOAT16_BOUND)


def _add_lora() -> str:
    from ..kernels.lora import add_lora

    y, low_rank, up, scales = _noise(77, 3072), _noise(77, 40), _noise(3072, 40), _noise(40).float() / 8
    expected = F.gelu(y + (low_rank * scales) @ up.float().T, approximate="tanh")
    return _compared(add_lora(y, low_rank, scales, up, True), expected, _BFLOAT16_BOUND)


def _fp8_quantization() -> str:
    from ..kernels.quantize import quantize_fp8_per_token

    x, up, gain, shift = _noise(77, 3072), _noise(77, 3072), _noise(3072), _noise(3072)
    cases = {
        ("gelu",): F.gelu(x.float(), approximate="tanh"),
        ("swiglu", up): F.silu(x.float()) * up,
        ("layer_norm", gain, shift): F.layer_norm(x.float(), (3072,), gain.float(), shift.float(), 1e-6),
        ("rms_norm", gain): F.rms_norm(x.float(), (3072,), gain.float(), 1e-6),
    }
    results = [quantize_fp8_per_token(x, 1e-12, *arguments, eps=1e-6) for arguments in cases]
    results.append(
        quantize_fp8_per_token(x[13:, 1024:], 1e-12, "", above=x[:13, 1024:], left=x[:, :1024])  # in parts
    )
    actual = torch.stack([rows.float() * scales for rows, scales in results])
    return _compared(actual, torch.stack([*cases.values(), x.float()]), _FP8_BOUND)


def _fp8_matmul(environment: Environment) -> str:
    """The input is a concatenation, as in FLUX.2's single blocks. Each part meets a slice of the weight."""
    PrecisionPlan(quantization={"": "fp8"}).require_support(environment)
    layer = nn.Linear(3072, 1024, device="cuda", dtype=torch.bfloat16)
    parts = [_noise(256, 1024), _noise(256, 2048)]
    expected = F.linear(torch.cat(parts, dim=1).float(), layer.weight.float(), layer.bias.float())
    quantize({"": layer}, {"": "fp8"})
    with PassManager(switched_on({}), PassContext(environment, frozenset({"fp8"}))):
        actual = layer(torch.cat(parts, dim=1))
    return _compared(actual, expected, _FP8_BOUND)


def _cudnn_attention() -> str:
    q, k, v = _noise(3, 1, 8, 1031, 128)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        actual = F.scaled_dot_product_attention(q, k, v)
    return _compared(actual, (q.float() @ k.float().mT / 128**0.5).softmax(-1) @ v.float(), _BFLOAT16_BOUND)


def _attention(backend: AttentionBackend, environment: Environment) -> str:
    call = Attention(*_noise(3, 1, 8, 1031, 128))
    return _compared(backend.attend(call, environment), backend.reference(call), backend.tolerance)


def _sparse_attention(backend: SparseBackend, environment: Environment) -> str:
    sparsity = Sparsity.of(0.4, [(2, 19, 26)], True, environment.device)
    arguments = Attention(*_noise(3, 1, 8, 1031, 128)), environment, sparsity
    return _compared(
        backend.attend_sparsely(*arguments), backend.sparse_reference(*arguments), backend.tolerance
    )


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, device=detect().device, dtype=torch.bfloat16)


def _compared(actual: Tensor, expected: Tensor, bound: float) -> str:
    error = float((actual.float() - expected).norm() / expected.norm())
    figures = f"error {error:.1e} (bound {bound:.1e})"
    if not error <= bound:
        raise GateError(f"It differs from eager: {figures}")
    return figures
