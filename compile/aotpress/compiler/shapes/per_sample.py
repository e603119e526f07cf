"""A batch axis that the loader loops over. The graph is built for one sample, and so loses no speed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...config import Axis
from ...core.calls.call import Call
from ...format.signature import Signature
from ..capture.calls import CapturedCall
from .dynamic import AxisError, declared_dims, require_in_range


@dataclass(frozen=True)
class BatchAxis:
    name: str
    range: tuple[int, int]
    dims: Mapping[str, int]
    """For each tensor that has the axis, its dim."""

    @classmethod
    def of(cls, records: Sequence[CapturedCall], axes: Mapping[str, Axis]) -> BatchAxis | None:
        for name, axis in axes.items():
            if axis.per_sample and (refs := declared_dims(records[0].call, axis)):
                sizes = {ref: [each.call.tensors[ref[0]].shape[ref[1]] for each in records] for ref in refs}
                require_in_range(name, axis, sizes[refs[0]])
                for path, output in records[0].outputs.items():
                    if output.shape[:1] != (sizes[refs[0]][0],):
                        raise AxisError(f"`{path}` does not have `{name}` as its dim 0. Remove `per_sample`.")
                return cls(name, axis.range, dict(ref for ref in refs if sizes[ref] == sizes[refs[0]]))
        return None

    def first_sample(self, call: Call) -> Call:
        return call.with_tensors(call.sample(0, self.dims))

    def added_to(self, signature: Signature) -> Signature:
        """From the signature of the graph for one sample."""
        tensors = dict(signature.tensors)
        for path, dim in self.dims.items():
            shape = tuple(
                self.name if index == dim else each for index, each in enumerate(tensors[path].shape)
            )
            tensors[path] = tensors[path].model_copy(update={"shape": shape})
        changes = {
            "tensors": tensors,
            "axes": signature.axes | {self.name: self.range},
            "per_sample": self.name,
        }
        return signature.model_copy(update=changes)


def for_one_sample(signature: Signature) -> Signature:
    """The inverse of `added_to`."""
    name = signature.per_sample
    tensors = {
        path: spec.model_copy(update={"shape": tuple(1 if each == name else each for each in spec.shape)})
        for path, spec in signature.tensors.items()
    }
    axes = {axis: ends for axis, ends in signature.axes.items() if axis != name}
    return signature.model_copy(update={"tensors": tensors, "axes": axes, "per_sample": None})


def independent_samples(call: Call, dims: Mapping[str, int]) -> dict[str, Tensor]:
    """A batch that was extended with copies would hide code that mixes its samples.

    So each further sample is shuffled along each of its dims, which a norm cannot undo, and is scaled, which
    a mean cannot miss. Its values stay in the range that the model gives them.
    """
    generator, changed = torch.Generator().manual_seed(0), {}
    for path, dim in dims.items():
        first, *others = call.tensors[path].split(1, dim)
        for index, sample in enumerate(others):
            for each, size in enumerate(sample.shape):
                sample = sample.index_select(
                    each, torch.randperm(size, generator=generator).to(sample.device)
                )
            gain = 1 - 0.6 * (index + 1) / len(others)
            others[index] = sample * gain if sample.is_floating_point() else sample
        changed[path] = torch.cat([first, *others], dim)
    return changed
