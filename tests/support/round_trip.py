"""What an inference Space does: python round_trip.py CONFIG SOURCE ARGUMENTS_AS_JSON [random]

Loads the package, makes a picture with it and without it, and prints how that went.
"""

import inspect
import json
import sys

import numpy as np
import torch

import aotpress
from aotpress import sources
from aotpress.config import read_config
from aotpress.core import accuracy
from aotpress.core.calls.call import Call
from aotpress.core.modules.components import components, named_modules
from aotpress.core.modules.forward import forwards_replaced, original_forward
from aotpress.environment import detect
from aotpress.events import Log


def in_float32(module):
    """Its `forward`, which must return one tensor, computed in float32 and rounded once."""

    def forward(*args, **kwargs):
        call = Call.bind(inspect.signature(original_forward(module)), args, kwargs)
        return accuracy._widened_run(module, call, torch.float32)["output"].to(call.inputs()[0].dtype)

    return forward


def main(reference, source, arguments, random=False):
    config = read_config(reference).randomised() if random else read_config(reference)
    config = config.model_copy(update={"examples": (config.examples[0] | json.loads(arguments),)})
    workload = sources.prepare(config, Log(config.name, lambda _: None)).load(detect().device)
    if config.weights == "random":  # a fine-tune, as far as the package can tell
        for module in components(workload.model).values():
            for weight in module.parameters():
                weight.data *= torch.empty_like(weight).uniform_(0.8, 1.2)

    def pixels():
        return np.stack(workload.sample().frames).astype(float)

    report = aotpress.load(workload.model, source, strict=True)
    compiled = pixels()
    modules = named_modules(workload.model)
    with forwards_replaced(dict.fromkeys(modules.values())):
        eager = pixels()  # afterwards, because loading may have quantised the model
    figures = {}
    if config.dtype != "float32":
        with forwards_replaced({modules[path]: in_float32(modules[path]) for path in report.patched}):
            precise = pixels()
        figures = {"error": np.std(compiled - precise), "eager_error": np.std(eager - precise)}
    print(
        json.dumps(
            {
                **vars(report),
                **figures,
                "maxdiff": np.abs(eager - compiled).max(),
                "contrast": eager.std(),
            }
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
