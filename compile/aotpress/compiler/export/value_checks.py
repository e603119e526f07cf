"""Makes a graph treat a bad index or divisor as eager does.

Inductor's CPU kernels end the process on one, and all its kernels take any index of -1 for the last element.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch.fx.proxy import GraphAppendingTracer

_DIVISIONS = ("floor_divide", "floordiv", "div", "remainder", "fmod")
_FROM_THE_END = ("index", "index_put", "index_fill", "take", "take_along_dim")
"""The operations for which eager, too, counts a negative index from the end."""


def add_value_checks(module: fx.GraphModule, has_flag: bool) -> None:
    """With `has_flag`, bad values are replaced by harmless ones, and make the graph's last output false.

    Without it, which is for a GPU, a negative index is made one that fails the kernel's own assertion.
    """
    graph, flags = module.graph, []
    proxy: Callable[[Any], Any] = functools.partial(fx.Proxy, tracer=GraphAppendingTracer(graph))
    from_inputs: set[fx.Node] = set()
    for node in list(graph.nodes):
        if node.op == "placeholder" or (
            from_inputs.intersection(node.all_input_nodes)
            and not isinstance(node.meta.get("val"), torch.SymInt)
        ):
            from_inputs.add(node)
        if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace != "aten":
            continue
        name = node.target.__name__.partition(".")[0].strip("_")
        names = (each.name for each in node.target._schema.arguments)
        arguments = dict(zip(names, node.args, strict=False)) | node.kwargs
        with graph.inserting_before(node):
            for index, size in _indices(name, arguments, proxy):
                if index not in from_inputs:
                    continue
                given = proxy(index)
                if has_flag:
                    is_valid = (given >= (-size if name in _FROM_THE_END else 0)) & (given < size)
                    flags.append(is_valid.all())
                    node.replace_input_with(index, (given * is_valid).node)
                elif name not in _FROM_THE_END:
                    node.replace_input_with(index, given.masked_fill(given < 0, size).node)
            divisor = arguments.get("other")
            if has_flag and name in _DIVISIONS and divisor in from_inputs and _is_integer(node):
                flags.append((proxy(divisor) != 0).all())
                node.replace_input_with(divisor, proxy(divisor).masked_fill(proxy(divisor) == 0, 1).node)

    if flags:
        (output,) = graph.find_nodes(op="output")
        reserved = output.all_input_nodes[-1]
        with graph.inserting_before(output):
            flag = functools.reduce(operator.and_, flags).node
        flag.meta = dict(reserved.meta)
        output.replace_input_with(reserved, flag)
    module.recompile()


def _indices(
    name: str, arguments: dict[str, Any], proxy: Callable[[fx.Node], Any]
) -> Iterator[tuple[fx.Node, Any]]:
    """Each tensor of indices that an operation takes, with the size that they count in."""
    index = arguments.get("index") or arguments.get("indices")
    if name.startswith("embedding") and index:
        yield index, arguments.get("num_weights") or proxy(arguments["weight"]).size(0)
    elif name == "one_hot" and arguments.get("num_classes", -1) != -1:
        yield arguments["self"], _as_size(arguments["num_classes"], proxy)
    elif isinstance(index, list | tuple) and name in _FROM_THE_END:
        dim = 0
        for each in index:
            if each and _is_integer(each):
                yield each, proxy(arguments["self"]).size(dim)
            dim += each.meta["val"].ndim if each and not _is_integer(each) else 1  # a mask spans several
    elif isinstance(index, fx.Node) and _is_integer(index):
        if name == "take" or (name == "take_along_dim" and arguments.get("dim") is None):
            yield index, proxy(arguments["self"]).numel()
        elif "dim" in arguments and "self" in arguments and arguments["self"].meta["val"].ndim:
            yield index, proxy(arguments["self"]).size(arguments["dim"])


def _as_size(value: Any, proxy: Callable[[fx.Node], Any]) -> Any:
    return proxy(value) if isinstance(value, fx.Node) else value


def _is_integer(node: fx.Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) in (torch.int64, torch.int32, torch.int16, torch.int8)
