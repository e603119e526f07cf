"""Has the pool compile graphs while the eager sample is made, for which the model has to be unquantised."""

from __future__ import annotations

from functools import partial

from ..compiler.capture.calls import Capture, CapturedCall, Example, capture
from ..compiler.capture.predictions import predicting_once
from ..compiler.capture.targets import denoisers, find_auxiliary, lora_targets, targets_of
from ..compiler.graphs.compiler import Compiler
from ..compiler.quantize import one_of_each_layout, quantization_rules, unquantized_among
from ..config import Config
from ..core.collector import frozen
from ..core.modules.components import named_modules
from ..events import Log
from ..lora.layers import lora_removed
from ..precision.apply import quantized_for_a_while
from ..serving.load.loader import unpatched
from ..sources.base import Workload
from .parts import roles_of


def submit_early(workload: Workload, config: Config, compiler: Compiler, log: Log) -> Capture | None:
    """Gives the calls of the modules that stay as they are. They serve the gate as fresh inputs."""
    if not compiler.generator.pool:
        return None
    model, targets = workload.model, targets_of(workload.model, config)
    rules = quantization_rules(config, named_modules(model), targets)
    plain = unquantized_among(targets | find_auxiliary(model, config), model, config)
    others = one_of_each_layout({path: each for path, each in targets.items() if path not in plain}, rules)
    lora = lora_targets(model, targets, config.lora, Log(log.name, lambda _: None))
    records: list[CapturedCall] = []

    def run(example: Example) -> None:
        """In a capture of their own, since before quantising they would join the plain modules' groups."""
        with predicting_once(denoisers(model).values()):
            records.extend(capture(others, [example]).records)

    with unpatched(model), lora_removed(*targets.values()), frozen():
        with log.stage("capture what can start compiling"):
            found = capture(plain, [partial(run, each) for each in workload.examples(2)])
        compiler.submit(found, roles_of(workload, config, found, lora), is_all=not others)
        with quantized_for_a_while(others, rules):
            repeated = capture(others, [partial(_repeat, each) for each in records])
            compiler.submit(repeated, roles_of(workload, config, repeated, lora))
    return found if plain else None


def _repeat(record: CapturedCall) -> None:
    record.restored().call.run(record.module.forward)
