"""Compiles the targets, and where one does not compile as a whole, the largest parts of it that do."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from ..compiler.capture.calls import Capture, capture
from ..compiler.capture.parts import axes_of_part, blocks_of, largest_parts
from ..compiler.capture.targets import find_auxiliary
from ..compiler.graphs.compiler import Compiler, Roles, Uncompiled
from ..config import Config
from ..core.modules.components import named_modules
from ..events import Log
from ..paths import contains
from ..sources.base import Workload


class Compiled(NamedTuple):
    traced: Capture
    """The calls of the modules that have graphs."""
    parts: frozenset[str]
    splits: tuple[str, ...]
    """As in the manifest."""


def roles_of(workload: Workload, config: Config, traced: Capture, lora: Collection[str]) -> Roles:
    modules, auxiliary = named_modules(workload.model), find_auxiliary(workload.model, config)
    wholes = () if config.targets or config.axes else traced.paths - auxiliary.keys()
    splittable = [path for path in wholes if blocks_of(modules, path)]
    return Roles(lambda group: config.axes_of(group.records[0].path), lora, auxiliary.keys(), splittable)


def compile_in_parts(
    compiler: Compiler,
    workload: Workload,
    config: Config,
    traced: Capture,
    lora: Collection[str],
    check: Callable[[Capture], None],
    log: Log,
) -> Compiled:
    """`traced` has the calls of the targets and the auxiliary modules. `check` gets those of the parts."""
    modules, roles = named_modules(workload.model), roles_of(workload, config, traced, lora)
    compiler.progress.expect(group.module_class for group in traced.groups.values())
    main = traced.without(roles.auxiliary)
    others = traced.without(main.paths)
    for path in sorted({*roles.auxiliary} - traced.paths):
        log.warning(f"the examples never call the auxiliary module {path}, so it stays eager")
    compiler.submit(main, roles, is_all=not others.groups)
    compiler.submit(others, roles)
    refused = refusals = compiler.start(main, modules, roles)
    tried, inner = set[str](), list[Uncompiled]()
    while parts := largest_parts(modules, [path for each in refusals for path in each.paths]):
        for each in refusals:
            log.warning(each.cause)
        with log.stage(f"capture the {len(parts)} largest parts of what did not compile"):
            check(found := capture(parts, workload.examples(1), parts=parts))
        traced.absorb(found)
        compiler.submit(found, of_parts := Roles(partial(axes_of_part, config=config, traced=traced), lora))
        refusals = compiler.start(found, modules, of_parts)
        tried |= parts.keys()
        inner += refusals
    for each in refusals if tried else ():
        log.warning(each.cause)

    split = [each for each in refused if _has_compiled_part(each, compiler)]
    failed = [each for each in refused if each not in split]
    if compiler.paths:
        failed += compiler.start(others, modules, roles)
    compiler.require_any(failed)
    compiler.progress.expect(())
    return Compiled(traced.of(compiler.paths), frozenset(tried), _causes([*split, *inner] if split else []))


def _has_compiled_part(refusal: Uncompiled, compiler: Compiler) -> bool:
    return any(contains(outer, inner) for outer in refusal.paths for inner in compiler.paths)


def _causes(refusals: Sequence[Uncompiled]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each.cause for each in refusals))
