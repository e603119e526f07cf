"""Triton's interpreter, which runs a kernel's own code on a CPU."""

import torch
import triton
import triton.language as tl
from triton.runtime import interpreter


def interpret(monkeypatch, *modules):
    """`modules` launch their kernels through `wrap_triton`."""
    for module in modules:
        for name, each in vars(module).copy().items():
            jitted = each.fn if isinstance(each, triton.runtime.Autotuner) else each
            if isinstance(jitted, triton.JITFunction):
                monkeypatch.setattr(module, name, interpreter.InterpretedFunction(jitted.fn))
        monkeypatch.setitem(vars(module), "wrap_triton", lambda kernel: kernel)
    monkeypatch.setattr(tl, "zeros", lambda shape, dtype: tl.full(shape, 0, dtype))
    for name, combine in (("sum", tl.standard._sum_combine), ("max", tl.standard._elementwise_max)):
        monkeypatch.setattr(
            tl, name, lambda x, axis=None, combine=combine, **how: tl.reduce(x, axis, combine, **how)
        )
    monkeypatch.setattr(tl, "cumsum", lambda x: tl.associative_scan(x, 0, tl.standard._sum_combine))
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", _keeping_index(interpreter._patch_lang_tensor))
    monkeypatch.setattr(interpreter, "_convert_float", _converted)
    dot = interpreter.InterpreterBuilder.create_dot
    monkeypatch.setattr(
        interpreter.InterpreterBuilder,
        "create_dot",
        lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest),
    )


def _widened(operand):
    """It would multiply the bits of bfloat16 as integers."""
    if operand.dtype != tl.bfloat16:
        return operand
    values = _converted(operand.data, tl.bfloat16, tl.float32, None).view("float32")
    return interpreter.TensorHandle(values, tl.float32)


def _keeping_index(patch):
    """It turns a loop's end into an int in a way that NumPy no longer allows."""

    def patched(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    return patched


def _converted(bits, source, target, _rounding):
    """Its own conversion loses the carry when it rounds, and FP8's subnormal numbers."""
    dtypes = {tl.float32: torch.float32, tl.float16: torch.float16, tl.bfloat16: torch.bfloat16}
    dtypes[tl.float8e4nv] = torch.float8_e4m3fn
    values = torch.from_numpy(bits.copy().reshape(-1).view("uint8")).view(dtypes[source]).to(dtypes[target])
    return values.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(bits.shape)
