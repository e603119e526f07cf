"""From the weights that a `forward` uses to the plain tensors that its graph takes."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from torch import Tensor

from ..core.dicts import DictCheck
from ..core.modules.structure import Structure, slot_names
from ..format.manifest import digest
from ..precision.schemes import is_quantized, is_torchaos
from .reads import steps
from .reads.snapshot import Snapshot

_IMMATERIAL = ("hp_value_lb", "kernel_preference")
"""Settings of torchao's that choose a kernel, or keep a row of zeros from becoming NaN."""


class Weights:
    def __init__(self, by_path: Mapping[str, Tensor]) -> None:
        quantized = {path: each for path, each in by_path.items() if is_quantized(each)}
        inside = Structure(quantized)
        self._inside = _snapshot(inside)
        self.quantized = list(quantized.values())
        self.tensors = {path: each for path, each in by_path.items() if path not in quantized}
        """In the graph's order: the plain weights, and then the tensors inside the quantised ones."""
        self.tensors |= {path.removeprefix("self."): each for path, each in inside.bindings.items()}
        entries = inside.entries.items()
        material = {path: each for path, each in entries if not path.endswith(_IMMATERIAL)}
        self.layout = digest(material) if quantized else None
        """A digest of which weights are quantised, and how."""
        code = [
            table for cls in set(map(type, filter(is_torchaos, self.quantized))) for table in _code_of(cls)
        ]
        self.has_torchaos_code = DictCheck(code, lambda: all(map(_is_unpatched, code)))
        """A graph computes what torchao does, and a program may have replaced that."""

    def is_unchanged(self) -> bool:
        """Whether the quantised weights still hold the same tensors and settings."""
        return not self.quantized or (self._inside.is_unchanged() and self.has_torchaos_code())


def _snapshot(structure: Structure) -> Snapshot:
    """As if a trace had read all that its objects and containers hold."""
    owners = [*structure.objects, *structure.containers, *structure.bindings.tensors]
    reads = [
        steps.Read(len(structure.objects) + index, steps.contents, None, "")
        for index in range(len(structure.containers))
    ]
    for index, each in enumerate(structure.objects):
        reads += (steps.Read(index, getter, None, "") for getter in (steps.class_of, steps.namespace))
        reads += (steps.Read(index, steps.field, name, "") for name in slot_names(each))
    values = [*owners, *(getter(owners[owner], key) for owner, getter, key, _ in reads)]
    return Snapshot([*(steps.Read(0, steps.constant, each, "") for each in owners), *reads], values)


def _code_of(cls: Any) -> list[Mapping[Any, Any]]:
    """The dicts of its methods, and of its handlers for torch functions and for operations."""
    tables = (getattr(cls, name, {}).get(cls) for name in ("_TORCH_FN_TABLE", "_ATEN_OP_TABLE"))
    classes = (each for each in cls.__mro__ if each not in Tensor.__mro__)
    return [*(gc.get_referents(vars(each))[0] for each in classes), *filter(None, tables)]


def _is_unpatched(table: Mapping[Any, Any]) -> bool:
    functions = (getattr(each, "__func__", each) for each in list(table.values()))
    ends = (end for each in functions if type(each) is FunctionType for end in (each, inspect.unwrap(each)))
    return all(
        str(getattr(each, "__globals__", {}).get("__name__", "torch")).startswith("torch") for each in ends
    )
