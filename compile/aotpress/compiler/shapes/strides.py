"""Asks the guard whether it would serve the captured calls, and records the strides that it needs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...core.calls.call import Call, autocast
from ...core.calls.layouts import Layout, telling_strides
from ...core.calls.outputs import split_output
from ...core.modules.forward import original_forward
from ...errors import GuardError
from ...format.graph import ExportedGraph
from ...format.signature import AS_BUILT
from ...serving.guard.matcher import Matcher
from ...serving.guard.results import Results
from ...tracing.cache import Watch
from ..capture.calls import CapturedCall


def with_argument_orders(graph: ExportedGraph, records: Sequence[CapturedCall], device: str) -> ExportedGraph:
    """Raises GuardError for a call that would run eager, while the build can still go on with the parts.

    It only traces, and so needs no GPU.
    """
    matcher, orders = Matcher(graph, device), dict[str, tuple[int, ...]]()
    for record in records:
        _results(matcher, record.module, record.call)
        layouts = {path: Layout.of(record.call.tensors[path]) for path in graph.signature.inputs}
        permuted = {path: each.order for path, each in layouts.items() if each.is_permuted}
        orders = orders or {path: permuted[path] for path in permuted.keys() - {*graph.channels_last}}
    return graph.model_copy(update={"argument_orders": orders})


def with_result_orders(graph: ExportedGraph, record: CapturedCall, device: str) -> ExportedGraph:
    """Runs eager on one contiguous sample, and records where it lays out a result otherwise than a trace."""
    first = record.restored().call
    call = first.with_tensors(first.sample(0, graph.signature.sample_dims())).mapped(Tensor.contiguous)
    if not graph.signature.covers(graph.signature.sizes(call.tensor_meta())):
        return graph
    with torch.no_grad():
        eager = split_output(call.run(original_forward(record.module)))[1].values()
    traced, orders = _results(Matcher(graph, device), record.module, call), {}
    for index, result in enumerate(eager):
        like = torch.empty_strided(result.shape, traced.strides(index, result, result.shape), device="meta")
        if telling_strides(like) != telling_strides(result) and Layout.of(result).is_dense:
            orders[index] = Layout.of(result).order
    requires = {*graph.requires} - {"result_orders"} | ({"result_orders"} if orders else set())
    return graph.model_copy(update={"result_orders": orders, "requires": tuple(sorted(requires))})


def in_any_order(graph: ExportedGraph, record: CapturedCall, device: str) -> set[int]:
    """The outputs whose dims the gate lets lie in another order than eager's.

    Eager's convolutions and attention choose a layout by the sizes and the hardware, which no trace can know.
    """
    call, sizes = record.call, graph.signature.sizes(record.call.tensor_meta())
    with torch.no_grad(), autocast(call.autocast):
        placements = Matcher(graph, device).inputs(record.module, call, sizes, Watch()).found.trace.placements
    carried = (index for index in graph.channels_last_state if len(placements[index].strides or ()) == 5)
    return {*carried, *(index for index, each in enumerate(placements) if each.is_up_to_a_kernel)}


def _results(matcher: Matcher, module: nn.Module, call: Call) -> Results:
    sizes, watch = matcher.graph.signature.sizes(call.tensor_meta()), Watch()
    with torch.no_grad(), autocast(call.autocast):
        found = matcher.inputs(module, call, sizes, watch).found
        if reason := found.unmet(call):
            raise GuardError(reason, AS_BUILT)
        return matcher.results(module, call, sizes, found, watch)
