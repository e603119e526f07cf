"""Writes down each ATen operation of a trace, in a form that depends on nothing but what is computed.

Published packages hold digests of these lines. So a change to how one is spelt needs a new `SPELLING`.
"""

from __future__ import annotations

import hashlib
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ...format.operations import CHECKSUM_LENGTH
from ..errors import Refusal
from . import canonical
from .fakes import Fakes, TraceFunction, address, is_fake
from .repeats import Repeats
from .shortcuts import plain_result
from .sizes import Sizes

OTHER_OPERATIONS = "it runs other operations than the graph"
UNDO = "Undo that change, or publish the model as the Space sets it up, with `aotpress.publish`."

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_MAY_DO_NOTHING = ("to", "type_as", "contiguous", "dropout", "feature_dropout", "alpha_dropout")
_CLAMPING = ("slice", "split", "split_with_sizes", "chunk", "tensor_split", "squeeze", "narrow")
"""Their choices by size show in the shape or the number of their results, which the code may go on to use."""
_TORCH = ("aten", "prims", "quantized", "mkldnn", "onednn", "inductor")
_KERNEL_CHOICES = ("cudnn_enable", "cudnn_enabled")
_ALWAYS_CONTIGUOUS = ("contiguous", "linear", "mm", "bmm", "addmm", "layer_norm")
_LAID_OUT_AS_THEIR_INPUTS = ("cat", "stack", "clone", "_to_copy", "type_as", "gelu", "silu", "rms_norm")
"""By the same rule on every device. So are the results of views and of pointwise operations."""


class OperationLog(TorchDispatchMode):
    """With `expected`, the checksums of another trace, it ends at the first operation that differs."""

    def __init__(self, fakes: Fakes, sizes: Sizes, expected: str | None, spelling: int) -> None:
        super().__init__()
        self.checksums = ""
        self.uses: list[int] = []
        """For each use of a weight, the index of the read that found it."""
        self.custom: set[str] = set()
        """The operations that are not torch's own, like `library::name`."""
        self._fakes = fakes
        self._sizes = sizes
        self._repeats = Repeats(sizes)
        self._expected = expected
        self._hash = hashlib.sha256(b"" if spelling == 1 else b"spelling %d" % spelling)
        self._spelling = spelling
        self._names: dict[int, tuple[Tensor, canonical.Name]] = {}
        self._copies: list[tuple[int, str]] = []
        """What may have copied, or has decided strides. It is written only once an operation could tell."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch would put a wrapper around `__torch_dispatch__`, which imports Dynamo."""
        return False

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    @property
    def count(self) -> int:
        return len(self.checksums) // CHECKSUM_LENGTH

    def name(self, tensor: Tensor, name: canonical.Name) -> None:
        self._names[id(tensor)] = tensor, name

    def write(self, *parts: Any) -> None:
        line = self._spelt(parts).encode()
        self._hash.update(line + b"\n")
        checksum = hashlib.sha256(line).hexdigest()[:CHECKSUM_LENGTH]
        if self._expected is not None and not self._expected.startswith(checksum, len(self.checksums)):
            raise Refusal(OTHER_OPERATIONS, UNDO)
        self.checksums += checksum

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with TraceFunction(None), torch._C.DisableTorchFunction():
            return self._run(func, args, kwargs or {})

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, schema = func.__name__.partition(".")[0], func._schema
        if name == "lift_fresh" and not is_fake(args[0]):  # the code has made a tensor of Python's numbers
            given: dict[str, Any] = {"values": args[0].tolist()}
        else:
            args, kwargs = tree_map_only(Tensor, self._fakes.of, (args, kwargs))
            given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        written = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        self._require_temporary(list(map(given.get, written)))
        if self._spelling > 1 and name == "dropout" and not (given["train"] and given["p"]):
            return args[0]  # as in eager. Python's dispatcher would copy it.
        if self._copies and (written or "strided" in name or func.namespace not in ("aten", "prim")):
            self.write("contiguous", self._copies)
            self._copies = []

        choices = nullcontext() if name in _CLAMPING else self._sizes.assuming_nothing()
        with self._fakes.mode, enable_python_dispatcher(), choices:  # torch 2.8 needs it for symbolic sizes
            # A CPU's kernel keeps channels last, and a GPU's does not.
            is_contiguous = name == "group_norm" and self._fakes.device(args[0]).type == "cuda"
            if (result := plain_result(func, given, is_contiguous)) is None:
                result = self._repeats.result(func, args, kwargs)
                result = result.new_empty(result.shape) if is_contiguous else result
        if "values" in given and name == "lift_fresh" and not args[0].untyped_storage().resizable():
            self._fakes.inputs[address(result)] = "an array"  # which eager's tensor shares its memory with
        if func.namespace in ("prim", "profiler") or name.startswith("sym_"):
            return result
        if func.namespace not in _TORCH:
            self.custom.add(schema.name)
        if not (name in _MAY_DO_NOTHING and result is args[0]):
            outputs = list(filter(is_fake, tree_leaves(result)))
            self._fakes.claim_outputs(outputs, (args, kwargs))
            self._note_layouts(func, name, (args, kwargs), outputs)
            if name == "contiguous" and id(args[0]) not in self._fakes.weights:
                self.name(result, self._name_of(args[0]))
                self._copies.append((self.count, self._spelt(args[0])))
            elif self._spelling > 1:
                self._write_canonical(func, given, outputs)
            elif name in canonical.RESHAPING and "dtype" not in given:
                self._write_results(outputs, "reshape", args[0], result.shape)
            else:
                self._write_call(str(func), given, outputs)
        return result

    def _write_canonical(self, func: Any, given: dict[str, Any], outputs: list[Tensor]) -> None:
        name, arguments = operation = canonical.operation(func, given, outputs)
        if name in ("to", "expand_as") and id(given.get("other")) in self._fakes.weights:
            self._name_of(given["other"])  # it gives only its dtype or its shape, but export takes it
        if (views := canonical.views(func, operation, outputs, self._spelt)) is not None:
            source = self._name_of(arguments["self"])
            if name in canonical.RESHAPING:
                self._copies.append((self.count, self._spelt((source, outputs[0].shape))))
            for output, view in zip(outputs, views, strict=True):
                self.name(output, view(source))
            return
        if canonical.commutes(operation):
            first, second = arguments["self"], arguments["other"]
            if self._rank(second) < self._rank(first):
                arguments |= {"self": second, "other": first}
                self._copies.append((self.count, "swapped"))  # the first operand decides the result's strides
        self._write_call(name, arguments, outputs)

    def _write_call(self, name: str, given: dict[str, Any], outputs: list[Tensor]) -> None:
        arguments = sorted((key, each) for key, each in given.items() if key not in _KERNEL_CHOICES)
        self._write_results(outputs, name, arguments, [each.dtype for each in outputs])

    def _write_results(self, outputs: list[Tensor], *line: Any) -> None:
        self.write(*line)
        for index, each in enumerate(outputs):
            self.name(each, f"%{self.count}.{index}")

    def _name_of(self, tensor: Tensor) -> canonical.Name:
        """A weight is known by the order of its uses. So its view takes a line, which counts as one."""
        if id(tensor) in self._fakes.weights:
            self.write("weight", tensor)
            return f"%{self.count}.0"
        if id(tensor) not in self._names:
            raise Refusal("it makes a tensor by other means than an operation")
        return self._names[id(tensor)][1]

    def _rank(self, operand: Tensor) -> tuple[bool, str]:
        is_a_weight = id(operand) in self._fakes.weights
        return is_a_weight, "" if is_a_weight else self._spelt(operand)

    def _note_layouts(self, func: Any, name: str, arguments: Any, outputs: list[Tensor]) -> None:
        unsure, inputs = self._fakes.laid_out_by_a_kernel, list(filter(is_fake, tree_leaves(arguments)))
        follows_its_inputs = (
            func.is_view or torch.Tag.pointwise in func.tags or name in _LAID_OUT_AS_THEIR_INPUTS
        )
        if name in _ALWAYS_CONTIGUOUS or not inputs:
            return
        if not follows_its_inputs or not unsure.isdisjoint(map(id, inputs)):
            unsure.update(map(id, outputs))

    def _require_temporary(self, written: Any) -> None:
        for tensor in filter(is_fake, tree_leaves(written)):
            if path := self._fakes.inputs.get(address(tensor)):
                raise Refusal(f"it changes `{path}` in place")

    def _spelt(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"({', '.join(map(self._spelt, value))})"
        if isinstance(value, _SYMBOLIC):
            return self._sizes.spelt(value)
        if not isinstance(value, Tensor):
            return repr(value)
        if id(value) in self._fakes.weights:
            self.uses.append(self._fakes.weights[id(value)])
            return f"{value.dtype}{list(value.shape)}"
        name = self._name_of(value)
        return name if isinstance(name, str) else self._spelt(name)
