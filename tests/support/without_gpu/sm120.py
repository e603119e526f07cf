"""ZeroGPU's card. Tracing for it runs no kernel, so a CPU can do that."""

import torch

from aotpress.compiler.export.module import ExportedModule
from aotpress.compiler.passes import switched_on
from aotpress.compiler.passes.base import Pass, PassContext
from aotpress.compiler.shapes.dynamic import dynamic_dims, traceable
from aotpress.environment import Environment
from aotpress.precision.attention import backend

SM120 = Environment(torch="2.11.0", cuda="13.0", architecture="sm120", hardware="RTX PRO 6000")


def traced(monkeypatch, group, config, attention=()):
    monkeypatch.setattr(Pass, "is_half_on_gpu", staticmethod(lambda x: x.dtype == torch.bfloat16))
    records = list(group.first.values())
    calls = [record.call for record in records]
    dims = dynamic_dims(calls, config.axes_of(next(iter(group.paths))), unread=())
    call = traceable(calls, dims)
    return ExportedModule(
        records[0].module,
        call,
        dims,
        switched_on({}),
        PassContext(SM120, quantized_attention=attention, backend=backend("8bit")),
        (),
    )
