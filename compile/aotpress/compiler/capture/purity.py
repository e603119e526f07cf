"""What one eager run tells about a module: whether a graph can replace it at all."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ...core.calls.call import Call
from ...core.calls.outputs import split_output
from ...core.modules.forward import original_forward
from ...core.modules.structure import Structure
from ...errors import BuildError
from ...format.signature import first_difference


def require_pure(module: nn.Module, call: Call) -> None:
    """A graph returns tensors, and assigns to the items of its arguments. The module may do no more."""
    before, copy, draws = Structure(module), call.mapped(torch.clone), _random_state()
    versions = _versions(before)
    with torch.no_grad():
        split_output(copy.run(original_forward(module)))

    for path, tensor in call.tensors.items():
        if not _identical(tensor, copy.tensors[path]):
            raise BuildError(
                f"it changes its argument `{path}` in place", "Choose a target around or inside it."
            )
    if not all(map(torch.equal, draws, _random_state())):
        raise BuildError(
            "it draws random numbers", "Call `.eval()` on the model, or pass the draws as arguments."
        )
    changed = [f"`{path}`" for path, version in _versions(before).items() if version != versions[path]]
    after = Structure(module).entries
    if change := next(iter(changed), None) or first_difference(after, before.entries):
        raise BuildError(
            f"it changes its own state ({change})", "Call `.eval()` on the model, or choose another target."
        )


def _identical(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def _versions(structure: Structure) -> dict[str, int]:
    return {path: tensor._version for path, tensor in structure.bindings.items() if not tensor.is_inference()}


def _random_state() -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
