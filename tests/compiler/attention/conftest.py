import pytest
import triton.language as tl

import toys
from aotpress.environment import detect
from aotpress.kernels.attention import forward, quantize_kv, select_tiles
from without_gpu.interpreter import interpret


@pytest.fixture
def run_kernel(monkeypatch):
    if toys.DEVICE != "cuda":
        interpret(monkeypatch, forward, quantize_kv, select_tiles)
        # The interpreter runs no PTX.
        monkeypatch.setattr(forward, "_bytes", lambda x: forward.to_int8(tl.maximum(x, 0)))
        monkeypatch.setattr(forward, "_load_pair", lambda place: (tl.load(place), tl.load(place + 1)))
        monkeypatch.setattr(forward, "_load_index", lambda place: tl.load(place))
    return lambda call, capability=0, *rest: forward.attention(call, detect().capability or capability, *rest)
