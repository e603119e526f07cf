"""What an author can do about each kind of reason."""

from __future__ import annotations

import re

_CURES = {
    r"without a graph for LoRAs": "Build it again with `lora = true`, or fuse the LoRA before `load`.",
    r"is a DoRA|no plain LoRA|LoRAs of rank": "Call `fuse_lora` before `load`, which puts it in the weights.",
    r"dropout is in training mode": "Call `.eval()` on the model after loading the adapter.",
    r"both fused and disabled": "Call `unfuse_lora` before `disable_lora`.",
    r"LoRA layer whose code": "Upgrade aotpress, or pin the peft that it was tested with.",
    r"which is not registered": "Import the code that registers it, and set the model up as in the build.",
    r"offloaded": 'Use `offload_type="block_level"`, or `enable_model_cpu_offload`.',
    r"has a LoRA": "Remove the hook or the wrapper, or call `fuse_lora` before `load`.",
    r"has size \d+ in dim": "Widen that axis's `range` in the config, and build again.",
    r"has shape|do not satisfy|takes a branch": "Add an axis or an example of this size, and build again.",
    r"argument `[^`]+` is": "Call it as in the build, or add an example of this call and build again.",
    r"the weights are on|is on \w+(:\d+)?, (and|built)": "Move the whole model to the device.",
    r"replaced its `forward`": "Call `load` first, and install that wrapper afterwards.",
    r"is active|hook is registered|is tracing": "Call the model outside of that.",
    r"changes too often": "Keep it the same during a request, or pass it as a tensor.",
    r"another structure|other operations|has changed|have changed": (
        "Undo that change, or publish the model as the Space sets it up, with `aotpress.publish`."
    ),
}
_HAS_ADVICE = re.compile(r"\. (Drop|Call|Build|Run|Check|Install|Upgrade|Use|Set|Try)\b")


def cure_for(reason: str) -> str | None:
    """None if the reason has its cure in it."""
    if _HAS_ADVICE.search(reason):
        return None
    found = (cure for pattern, cure in _CURES.items() if re.search(pattern, reason))
    return next(found, "It runs eager until that is changed, or a package is built for it.")
