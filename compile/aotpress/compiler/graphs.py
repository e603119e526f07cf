"""From kinds of call to compiled graphs."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ..config import Axis
from ..environment import Environment
from ..errors import BuildError
from ..events import Log
from ..manifest import Graph, graph_stem
from ..serving.calls import Call
from ..serving.structure import Structure
from ..signature import Signature
from .axes import dynamic_dims, traceable, with_followers
from .capture import Kind, Record
from .export import FixedAxisError, Program
from .purity import differentiates, optional_arguments, require_pure


class Compiler:
    """Writes the graphs of one package into its folder."""

    def __init__(
        self,
        folder: Path,
        environment: Environment,
        axes: Mapping[str, Axis],
        options: dict[str, Any],
        log: Log,
    ) -> None:
        self.graphs: list[Graph] = []
        self._folder = folder
        self._environment = environment
        self._axes = axes
        self._options = options
        self._log = log

    def compile(self, kind: Kind) -> None:
        """One graph, unless the model's code takes different paths for different sizes."""
        waiting = list(kind.first.values())
        require_pure(waiting[0].module, waiting[0].call)
        while waiting:
            graph = self._graph(kind, waiting)
            left = [record for record in waiting if not admits(graph.signature, record.call)]
            if len(left) == len(waiting):
                reason = graph.signature.mismatch(left[0].call.constants, left[0].call.facts())
                raise BuildError(
                    f"its graph serves none of the examples: {reason}. Add an example of another size."
                )
            self.graphs.append(graph)
            if waiting := left:
                self._log.info(f"{graph.name} does not hold for every size seen, so another graph follows")

    def _graph(self, kind: Kind, records: Sequence[Record]) -> Graph:
        name = self._unused_name(kind.module_class)
        module, calls = records[0].module, [record.call for record in records]
        file = self._folder / f"{name}.pt2"

        with self._log.stage(f"export {name}"):
            program = self._export(module, calls)
        with self._log.stage(f"compile {name}"):
            program.compile(file, self._environment, self._options)

        structure = Structure(module)
        on_host = zip(structure.tensor_paths, (each.is_cpu for each in structure.tensors), strict=True)
        graph = Graph(
            name=name,
            modules=tuple(kind.paths),
            module_class=kind.module_class,
            fingerprint=kind.fingerprint,
            unquantized_fingerprint=structure.unquantized_fingerprint,
            host_weights=tuple(path for path, is_cpu in on_host if is_cpu and self._environment.cuda),
            code=kind.code,
            signature=program.signature().model_copy(
                update={"optional": optional_arguments(module, calls[0])}
            ),
            output=program.output,
            sha256=hashlib.sha256(file.read_bytes()).hexdigest(),
        )
        (self._folder / graph.structure_file).write_text(json.dumps(structure.facts, indent=0))
        ranges = "".join(f", {axis} {low} to {high}" for axis, (low, high) in graph.signature.axes.items())
        self._log.info(f"{name}: {file.stat().st_size / 1e6:.2f} MB for {len(kind.paths)} module(s){ranges}")
        return graph

    def _export(self, module: nn.Module, calls: Sequence[Call]) -> Program:
        dims = dynamic_dims(calls, self._axes)
        declared = [each.place for each in dims if each.declared]
        if differentiates(module, calls[0]):
            if declared:
                raise BuildError("it runs autograd, which is traced at fixed sizes. Remove `axes`.")
            return Program(module, calls[0], (), autograd=True)

        call = traceable(calls, dims)
        program = Program(module, call, dims)
        try:
            program.signature()
        except FixedAxisError:
            # As a rule, some other dim has to change with the axis. Leaving all of them free shows which.
            everywhere = [(path, dim) for path, each in call.tensors.items() for dim in range(each.ndim)]
            free = Program(module, call, with_followers(dims, call, everywhere))
            free.signature()
            program = Program(module, call, with_followers(dims, call, free.tied_to(declared)))
        return program

    def _unused_name(self, module_class: str) -> str:
        stem = graph_stem(module_class)
        twins = sum(graph.name.partition("-")[0] == stem for graph in self.graphs)
        return f"{stem}-{twins + 1}" if twins else stem


def admits(signature: Signature, call: Call) -> bool:
    return signature.mismatch(call.constants, call.facts()) is None
