"""What export and Inductor get wrong, and what is done about each."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.proxy import GraphAppendingTracer
from torch.overrides import TorchFunctionMode

from ...errors import BuildError
from ..passes.history import HALF_DTYPES

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_CASTS = (torch.ops.aten.to.dtype, torch.ops.aten.to.device, torch.ops.aten.to.dtype_layout)
_DTYPE_ASSERTION = torch.ops.aten._assert_tensor_metadata.default
_SUBTRACTIONS = (torch.ops.aten.sub.Tensor, torch.ops.aten.subtract.Tensor)


def subtract_complex_by_adding(module: fx.GraphModule) -> None:
    """The native code cannot pass `alpha` to torch's own kernel. Inductor has one of its own for adding."""
    proxy: Any = functools.partial(fx.Proxy, tracer=GraphAppendingTracer(module.graph))
    for node in module.graph.nodes:
        if node.target in _SUBTRACTIONS and node.meta["val"].is_complex():
            first, second = node.args
            with module.graph.inserting_before(node):
                negated = (-proxy(second)).node if isinstance(second, fx.Node) else -second
            node.target, node.args = torch.ops.aten.add.Tensor, (first, negated)
    module.recompile()


def keep_casts_to_half(module: fx.GraphModule) -> None:
    """In a float32 model they are part of the result. Inductor leaves them out, unless it needs the bits."""
    graph = module.graph
    if any(_dtype(each) in HALF_DTYPES for each in graph.find_nodes(op="placeholder")):
        return
    for node in list(graph.nodes):
        if node.target in _CASTS and _dtype(node) in HALF_DTYPES:
            users = list(node.users)
            with graph.inserting_before(node.next):
                bits: Any = fx.Proxy(node, GraphAppendingTracer(graph)).view(torch.int16)
                kept = (bits | 0).view(_dtype(node)).node
            kept.meta = dict(node.meta)
            for user in users:
                user.replace_input_with(node, kept)
    module.recompile()


def drop_dead_code(module: fx.GraphModule) -> None:
    """Export asserts the dtype before each cast, which keeps alive what a pass has made unnecessary."""
    for node in module.graph.find_nodes(op="call_function", target=_DTYPE_ASSERTION):
        module.graph.erase_node(node)
    module.graph.eliminate_dead_code()
    module.recompile()


def forget_fake_results(shape_env: ShapeEnv) -> None:
    """Export traces with cuDNN and oneDNN switched off, and the caches of fake tensors keep the results.

    Inductor would take their strides for those of the real kernels, and read a gradient in the wrong layout.
    """
    FakeTensorMode.cache_clear()
    shape_env.fake_tensor_cache.clear()


class EqualKeysAndValues(TorchFunctionMode):
    """torch's attention does not check that it has as many values as keys, so tracing would not learn it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            given = dict(zip(("query", "key", "value"), args, strict=False)) | (kwargs or {})
            torch._check(given["key"].shape[-2] == given["value"].shape[-2])
        return func(*args, **(kwargs or {}))


def require_cpu_dtypes(graph: fx.Graph) -> None:
    if any(_dtype(each) in _FP8 for each in graph.find_nodes(op="placeholder")):
        raise BuildError(
            "it has tensors in FP8, for which Inductor writes no C++ that compiles",
            'Load the model on a GPU, or leave it unquantised and set `quantize = "int8"`.',
        )


def _dtype(node: fx.Node) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None)
