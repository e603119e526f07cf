"""The stock format: graphs that bind their weights by name, for the unguarded loaders of `spaces`."""

from __future__ import annotations

import inspect
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..config import Gate
from ..core.accuracy import compare
from ..core.calls.call import Call
from ..core.calls.containers import Stateful, is_plain_class
from ..core.modules.components import components, named_modules
from ..core.modules.forward import forwards_replaced, original_forward
from ..core.modules.structure import Structure
from ..environment import scratch_prefix
from ..errors import BuildError, GateError, summary
from ..events import Log
from ..format.graph import Check, CompiledGraph, summarised
from ..format.manifest import STOCK, Package, Stock, StockLoader
from .attention import preferring
from .capture.calls import Capture, CapturedCall, Example, first_call
from .export.module import compile_bound
from .passes import Passes
from .shapes.per_sample import for_one_sample
from .verify.gate import enforce_bounds
from .verify.probes import probes

_FILE = "package.pt2"
_UNBOUND = {
    "aot_inductor.package_constants_in_so": False,
    # Without these two, a small weight's values become part of the code.
    "always_keep_tensor_constants": True,
    "joint_graph_constant_folding": False,
}
_Forward = Callable[..., Any]


@dataclass(frozen=True)
class StockFormat:
    model: Any
    examples: Callable[[int], Sequence[Example]]
    passes: Passes
    inductor_options: Mapping[str, Any]
    bounds: Gate
    log: Log

    def require_supported(self, traced: Capture) -> None:
        """Refuse, before anything is compiled, what that loader would get wrong."""
        if isinstance(self.model, nn.Module):
            raise BuildError("The stock format is for diffusers pipelines. Leave out the stock format.")
        for why in traced.unsupported.values():
            raise _refusal(why.cause)
        for name, count in Counter(group.module_class for group in traced.groups.values()).items():
            structures = len(
                {group.fingerprint for group in traced.groups.values() if group.module_class == name}
            )
            if count > 1:
                what = f"has {structures} structures" if structures > 1 else f"gets {count} kinds of call"
                raise _refusal(f"{name} {what}, and it would run one graph for all")
        for record in traced.records:
            bindings, name = Structure(record.module).bindings, type(record.module).__name__
            with torch.no_grad():
                is_stateful = type(record.restored().call.run(original_forward(record.module))) is Stateful
            if is_stateful or any(map(is_plain_class, record.call.classes)):
                raise _refusal(f"{name} carries state in an argument, which it would not assign")
            saved = set(map(id, record.module.state_dict(keep_vars=True).values()))
            for path, tensor in bindings.items():
                if id(tensor) not in saved:
                    raise _refusal(f"`{path}` of {name} is outside the state dict, and it would stay unset")

    def make(self, package: Package, package_folder: Path, traced: Capture) -> Stock:
        """Compile each of a verified package's graphs once more, and put that through the gate."""
        if package.failures or len(package.graphs) != len(traced.groups):
            raise _refusal(next(iter(package.failures), "a block needs other graphs for other sizes"))
        loader, folders = _layout(self.model, package)
        checks: list[Check] = []
        for graph in package.graphs:
            if graph.signature.size_arguments:
                raise _refusal(f"it would keep one value of `{graph.signature.size_arguments[0]}`")
            with (
                tempfile.TemporaryDirectory(prefix=scratch_prefix(os.getpid())) as scratch,
                self.log.stage(f"make {graph.name} in the stock format"),
            ):
                (file := Path(scratch, "root", _FILE)).parent.mkdir()
                checks += self._make_graph(graph, package, traced, file)
                for folder in folders[graph.name]:
                    (package_folder / STOCK / folder).mkdir(parents=True)
                    shutil.copy(file, package_folder / STOCK / folder)
        files = [f"{folder}/{_FILE}" for each in folders.values() for folder in each]
        return Stock(
            loader=loader, components=_owners(package), files=tuple(files), checks=summarised(checks)
        )

    def _make_graph(self, graph: CompiledGraph, package: Package, traced: Capture, file: Path) -> list[Check]:
        records = [record for record in traced.records if record.path in graph.modules]
        module = records[0].module
        graph = _without_the_loop(graph, records)
        args, kwargs = tree_map_only(Tensor, Tensor.clone, first_call(module, self.examples(1)[0]))
        dims = {
            tensor: [
                dim for dim, size in enumerate(graph.signature.tensors[path].shape) if isinstance(size, str)
            ]
            for path, tensor in _bound(module, args, kwargs).tensors.items()
        }
        with preferring(graph.attention):
            options = {**self.inductor_options, **_UNBOUND}
            build = compile_bound(
                module, (args, kwargs), dims, self.passes, file.parents[1], package.environment, options
            )
        build.run().rename(file)

        load, checks = partial(_stock_forwards, file.parents[1], self.inductor_options), []
        modules = named_modules(self.model)
        try:
            checks += self._in_place(load({path: modules[path] for path in graph.modules}))
            for probe in probes(graph, records):
                path, module, call = probe.source.path, probe.source.module, probe.call()
                with probe.weights():
                    _, forward = load({path: module})[path]
                    checks += compare(
                        probe.label, module, call, partial(_with_keywords, forward, list(kwargs))
                    )
        except (RuntimeError, ValueError, AssertionError) as error:
            raise GateError(f"The stock loader cannot run {graph.name}: {summary(error)}") from error
        return list(enforce_bounds(f"stock {graph.name}", checks, self.bounds, self.log))

    def _in_place(self, forwards: Mapping[str, tuple[nn.Module, _Forward]]) -> list[Check]:
        """On the model's own tensors, not copies: that loader passes them on whatever their strides are."""
        checks: list[Check] = []
        seen: Counter[object] = Counter()

        def checked(path: str, module: nn.Module, forward: _Forward, /, *args: Any, **kwargs: Any) -> Any:
            call = _bound(module, args, kwargs)
            seen[layout := (*kwargs, *((each.shape, each.stride()) for each in call.inputs()))] += 1
            if seen[layout] <= 2:  # the second has other weights, as a rule
                checks.extend(
                    compare(f"{path} in place", module, call, lambda *_, **__: forward(*args, **kwargs))
                )
            return original_forward(module)(*args, **kwargs)

        wrappers = {
            module: partial(checked, path, module, forward) for path, (module, forward) in forwards.items()
        }
        with forwards_replaced(wrappers), torch.no_grad():
            for example in self.examples(2):
                example()
        return checks


def _without_the_loop(graph: CompiledGraph, records: Sequence[CapturedCall]) -> CompiledGraph:
    """That loader calls a graph once, so it gets one for a single sample."""
    dims = graph.signature.sample_dims()
    if any(each.call.tensors[path].shape[dim] > 1 for each in records for path, dim in dims.items()):
        raise _refusal("an example has a batch above 1, and it would not call a `per_sample` graph for each")
    return graph.model_copy(update={"signature": for_one_sample(graph.signature)})


def _stock_forwards(
    package_folder: Path, options: Mapping[str, Any], modules: Mapping[str, nn.Module]
) -> dict[str, tuple[nn.Module, _Forward]]:
    """What the real loader makes each module's `forward`. The modules are left as they were."""
    import spaces

    known_cpu = {"cpp.vec_isa_ok": options["cpp.vec_isa_ok"]}  # or it probes for a minute
    with forwards_replaced(dict.fromkeys(modules.values())), torch._inductor.config.patch(known_cpu):
        spaces.aoti_load_from_package_dir(nn.ModuleList(modules.values()), package_folder)
        return {path: (module, vars(module)["forward"]) for path, module in modules.items()}


def _layout(model: Any, package: Package) -> tuple[StockLoader, dict[str, list[str]]]:
    """The loader that patches just the targets, and the folders where it looks for each graph."""
    graphs, variant, owners = package.graphs, package.stock_variant, _owners(package)
    classes, parts = {graph.module_class for graph in graphs}, components(model)
    by_class = {
        path
        for owner in owners
        if set(getattr(parts[owner], "_repeated_blocks", None) or ()) == classes
        for path, module in parts[owner].named_modules(prefix=owner)
        if type(module).__name__ in classes
    }
    if by_class == {path for graph in graphs for path in graph.modules}:
        return "aoti_blocks_load", {graph.name: [f"{graph.module_class}.{variant}"] for graph in graphs}

    def folder(path: str) -> str:
        owner, _, inner = path.partition(".")
        return f"package/{variant}/{owner}/" + (f"submodules/{inner}" if inner else "root")

    modules = named_modules(model)
    for path in (path for graph in graphs for path in graph.modules if isinstance(modules[path], Iterable)):
        raise _refusal(f"it would take {path} for a list of blocks")
    return "aoti_load", {graph.name: list(map(folder, graph.modules)) for graph in graphs}


def _owners(package: Package) -> tuple[str, ...]:
    return tuple(dict.fromkeys(path.partition(".")[0] for graph in package.graphs for path in graph.modules))


def _bound(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    return Call.bind(inspect.signature(original_forward(module)), args, kwargs)


def _with_keywords(forward: _Forward, keywords: Sequence[str], /, *args: Any, **kwargs: Any) -> Any:
    """A recorded call spells out its defaults, and a stock graph takes only what it was traced with."""
    return forward(*args, **{name: kwargs[name] for name in keywords})


def _refusal(why: str) -> BuildError:
    return BuildError(
        f"The stock loader would be wrong: {why.rstrip('.')}. "
        "Leave out the stock format, and use `aotpress.load`."
    )
