"""Walks a module once, and gives its fingerprint and the places of its tensors.

Fingerprints are stored in manifests, so what the walk describes, and how, is part of the package format.
"""

from __future__ import annotations

import functools
import hashlib
import logging
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from pathlib import PurePath
from types import BuiltinFunctionType, CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...format.manifest import digest
from ...precision.linear import SETTINGS, QuantizedLinear
from ...precision.schemes import is_quantized
from ...precision.weight import QuantizedWeight
from ..calls.call import describe_tensor, is_plain
from .bindings import Bindings, Slot
from .code import code_digest
from .forward import PATCHED, has_original_forward

QUANTIZED = "#"
"""Marks the path of an entry that lies inside a quantised tensor."""
_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_MEMBERS = ("_parameters", "_buffers", "_modules")

# Where a model came from and how it was loaded: a fine-tune differs in these and computes the same way.
_PROVENANCE = frozenset(
    (
        *("_name_or_path", "name_or_path", "_commit_hash", "_class_name", "_use_default_values"),
        *("_diffusers_version", "transformers_version", "_is_hf_initialized", "_hf_peft_config_loaded"),
        "peft_config",
        *("fuse_lora", "load_lora_adapter"),  # quantising replaces them
        *("_is_param", "extra_repr"),  # left by torchao
        "_dynamo_static_input_type",  # left on a quantised weight by torch.compile
        *("_diffusers_hook", "_hf_hook", "_old_forward"),  # these hooks act by replacing `forward`
    )
)
_SAVED_AS = ("dtype", "architectures", "model_type")
"""What saving adds to the config of a transformers model."""
_UNDIGESTED = (nn.Module, QuantizedLinear, *Tensor.__mro__)
_LITERALS = (type(None), bool, int, float, complex, str, bytes, range, slice)


class Structure:
    """All that could be reached from a module's attributes when this was made."""

    def __init__(self, module: nn.Module | Mapping[str, Tensor]) -> None:
        self.entries: dict[str, str] = {}
        """The fingerprint. By path: classes, plain values, and the dtype and shape of each tensor."""
        self.objects: list[Any] = []
        self.containers: list[Collection[Any]] = []
        self.hooked: str | None = None
        """The path of an inner module that has a forward hook, which no entry shows."""
        self._slots: dict[str, Slot] = {}
        self._quantized: list[Tensor] = []
        self._functions: list[FunctionType] = []
        self._root = module
        self._seen: dict[int, str] = {}
        self._visit("self", module, None, None)
        self.bindings = Bindings(self._slots, self._quantized)

    @functools.cached_property
    def digest(self) -> str:
        return digest(self.entries)

    @functools.cached_property
    def unquantized_digest(self) -> str:
        """The digest that the module had before its weights were quantised."""
        return digest({path: entry for path, entry in self.entries.items() if QUANTIZED not in path})

    @functools.cached_property
    def code(self) -> str:
        """A digest of the code of its classes and functions."""
        bases = (base for each in dict.fromkeys(map(type, self.objects)) for base in each.__mro__)
        classes = dict.fromkeys(base for base in bases if base not in _UNDIGESTED)
        return code_digest(classes, self._functions)

    def _visit(self, path: str, value: Any, container: Any, key: Any) -> None:
        if isinstance(value, Enum | torch.dtype | PurePath):
            self.entries[path] = str(value)
        elif type(value) in _LITERALS:
            self.entries[path] = repr(value)
        elif isinstance(value, Tensor):
            self._visit_tensor(path, value, container, key)
        elif isinstance(value, torch.device):
            self.entries[path] = value.type
        elif isinstance(value, type | BuiltinFunctionType | ModuleType | logging.Logger):
            self.entries[path] = getattr(value, "__name__", "a logger")
        elif type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
            self.entries[path] = (
                f"{value.dtype}{list(value.shape)} {hashlib.sha256(value.tobytes()).hexdigest()}"
            )
        elif isinstance(value, tuple):
            self._visit_sequence(path, value)
        elif id(value) in self._seen:
            self.entries[path] = f"the same object as {self._seen[id(value)]}"
        else:
            self._visit_mutable(path, value)

    def _visit_tensor(self, path: str, tensor: Tensor, container: Any, key: Any) -> None:
        self.entries[path] = describe_tensor(tensor)
        if isinstance(tensor, QuantizedWeight):
            self._quantized.append(tensor)
            settings = tensor.scheme.fingerprint(tensor.shape[1])
            self.entries |= {f"{path}{QUANTIZED}{name}": each for name, each in settings.items()}
            self._visit_mapping(path + QUANTIZED, tensor.buffers, tensor.buffers.keys() - {*tensor.parts})
        elif is_quantized(tensor):
            self._quantized.append(tensor)
            self._visit_object(path + QUANTIZED, tensor)
        elif is_plain(tensor) and isinstance(container, dict | list):
            self._slots[path] = Slot(container, key)

    def _visit_sequence(self, path: str, values: Sequence[Any]) -> None:
        self.entries[path] = f"{len(values)} items"  # a list or a tuple: JSON configs turn one into the other
        for index, item in enumerate(values):
            self._visit(f"{path}.{index}", item, values, index)

    def _visit_mapping(self, path: str, values: Mapping[Any, Any], skip: Collection[str] = ()) -> None:
        self.containers.append(values)
        for key in sorted(values, key=str):
            if key not in skip and key not in _PROVENANCE:
                self._visit(f"{path}.{key}", values[key], values, key)

    def _visit_mutable(self, path: str, value: Any) -> None:
        self._seen[id(value)] = path
        if isinstance(value, nn.Module):
            self._visit_module(path, value)
        elif isinstance(value, list | deque):
            self.containers.append(value)
            self._visit_sequence(path, value)
        elif isinstance(value, set | frozenset):
            self.containers.append(value)
            self.entries[path] = str(sorted(map(repr, value)))
        elif isinstance(value, Mapping):
            self.entries[path] = "a mapping"
            self._visit_mapping(path, value)
        elif isinstance(value, FunctionType):
            self._functions.append(value)
            captured = tuple(map(_content, value.__closure__ or ()))
            self._visit_sequence(path, (value.__name__, captured, value.__defaults__))
        elif isinstance(value, MethodType):
            self._visit_sequence(path, (value.__func__, value.__self__))
        elif isinstance(value, functools.partial):
            self._visit_sequence(path, (value.func, value.args, value.keywords))
        else:
            self._visit_object(path, value)
            if QUANTIZED not in path:
                return
        if not isinstance(value, nn.Module | Mapping):
            del self._seen[id(value)]  # whether two modules share one function or list makes no difference

    def _visit_object(self, path: str, value: Any) -> None:
        self.objects.append(value)
        self.entries[path] = type(value).__name__
        is_config = type(value).__module__.startswith("transformers.") and hasattr(value, "model_type")
        self._visit_mapping(path, getattr(value, "__dict__", {}), _SAVED_AS if is_config else ())
        if slots := slot_names(value):
            self._visit_sequence(f"{path}.__slots__", tuple(getattr(value, name, None) for name in slots))

    def _visit_module(self, path: str, module: nn.Module) -> None:
        attributes = vars(module)
        if module is not self._root and any(map(attributes.get, _FORWARD_HOOKS)):
            self.hooked = path  # the root's hooks run around `forward`, outside the graph
        if _is_idle_lora(module):
            self._visit(path, module.base_layer, None, None)
            return

        self.objects.append(module)
        # A quantised layer is described as an ordinary one that has a quantised weight.
        cls, own = type(module), set[str]()
        if isinstance(module, QuantizedLinear):
            cls, own = nn.Linear, {*SETTINGS, *module.weight.parts}
        self.entries[path] = f"{cls.__name__}({', '.join(attributes['_modules'])})"
        # Whatever wraps the root's `forward` stays outside the graph, like its hooks.
        is_original = module is self._root or has_original_forward(module)
        self._visit_mapping(path, attributes, _bookkeeping() | own | {*PATCHED * is_original})
        for name in _MEMBERS:
            self._visit_mapping(path, attributes[name], own)


def slot_names(value: object) -> list[str]:
    members = (each for cls in type(value).__mro__ for each in vars(cls).values())
    return [each.__name__ for each in members if isinstance(each, MemberDescriptorType)]


def _is_idle_lora(module: nn.Module) -> bool:
    """A LoRA layer that is fused, or switched off, only calls the layer that it wraps."""
    return (
        type(module).__module__ == "peft.tuners.lora.layer"
        and hasattr(module, "base_layer")
        and module.merged != module.disable_adapters
        and has_original_forward(module)
    )


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


@functools.cache
def _bookkeeping() -> frozenset[str]:
    """The attributes that every module has, whatever this version of torch calls them."""
    return frozenset(vars(nn.Module())) - {"training"}
