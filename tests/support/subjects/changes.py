"""Things that people do to a model and to a call, each with whether a graph is still right afterwards."""

import copy
import types

import peft
import torch
from diffusers.hooks import HookRegistry, ModelHook
from torch import nn
from torch.nn.utils import parametrizations, prune

import toys


class Tagged(torch.Tensor):
    """Changes what a linear layer does with it, as quantised tensors do."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        return result * 2 if func is nn.functional.linear else result


class Doubling(ModelHook):
    def post_forward(self, module, output):
        return output * 2


class Louder(toys.Block):
    def forward(self, x, context, scale=1.0, mask=None):
        return super().forward(x, context, scale, mask) * 2


class TrainsLouder(nn.Module):
    def forward(self, x):
        return nn.functional.gelu(x) * 2 if self.training else nn.functional.gelu(x)


def lora(block):
    config = peft.LoraConfig(r=2, target_modules=["up"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, block).eval().requires_grad_(False)


def fused_lora(block):
    lora(block)
    block.up.merge()


def disabled_lora(block):
    lora(block)
    block.up.enable_adapters(False)


def unfused_again(block):
    fused_lora(block)
    block(*toys.inputs(dtype=block.gain.dtype))
    block.up.unmerge()


def assigned(block):
    block.load_state_dict({key: value * 1.5 for key, value in block.state_dict().items()}, assign=True)


def non_contiguous(block):
    block.down.weight.data = block.down.weight.data.t()


def misaligned(block):
    block.down.bias.data = torch.cat([block.down.bias.data[:1], block.down.bias.data])[1:]


def hook_removed(block):
    block.down.register_forward_hook(lambda *_: 0).remove()


def tagged(block):
    block.down._parameters["weight"] = block.down.weight.detach().as_subclass(Tagged)


def own_forward(block):
    block.activation.forward = types.MethodType(lambda self, x: x.tanh(), block.activation)


MODEL = {
    # Still compiled
    "assigned weights": (assigned, True),
    "weights changed in place": (lambda block: block.down.weight.data.mul_(1.5), True),
    "a non-contiguous weight": (non_contiguous, True),
    "a misaligned weight": (misaligned, True),
    "a non-persistent buffer": (lambda block: setattr(block, "offset", block.offset + 1), True),
    "a tensor attribute": (lambda block: setattr(block, "gain", block.gain * 2), True),
    "tied weights": (lambda block: setattr(block.down, "weight", block.up.weight), True),
    "a layer replaced by its like": (lambda block: setattr(block, "down", copy.deepcopy(block.down)), True),
    "a fused LoRA": (fused_lora, True),
    "a disabled LoRA": (disabled_lora, True),
    "a hook on the block": (lambda block: block.register_forward_hook(lambda _, __, out: out * 2), True),
    "a hook that was removed": (hook_removed, True),
    "an attribute that is not read": (lambda block: setattr(block.up, "layer_id", 7), True),
    "a layer that is not called": (lambda block: setattr(block, "spare", nn.Linear(2, 2)), True),
    "training mode, which it does not read": (lambda block: block.train(), True),
    "a hook inside that does nothing": (
        lambda block: block.down.register_forward_hook(lambda *_: None),
        True,
    ),
    "a layer that does the same, with other code": (
        lambda block: setattr(block, "activation", TrainsLouder().eval()),
        True,
    ),
    # Eager
    "an unfused LoRA": (lora, False),
    "a LoRA unfused again": (unfused_again, False),
    "another eps": (lambda block: setattr(block.norm, "eps", 0.5), False),
    "another activation": (lambda block: setattr(block, "activation", nn.SiLU().eval()), False),
    "a bias removed": (lambda block: setattr(block.down, "bias", None), False),
    "a weight of another shape": (lambda block: setattr(block, "gain", block.gain[:1]), False),
    "a weight of another dtype": (
        lambda block: setattr(block.gain, "data", block.gain.double()),
        False,
    ),
    "a hook inside": (lambda block: block.down.register_forward_hook(lambda _, __, out: out * 2), False),
    "a pre-hook inside": (
        lambda block: block.down.register_forward_pre_hook(lambda _, args: args[0] * 2),
        False,
    ),
    "a diffusers hook inside": (
        lambda block: HookRegistry.check_if_exists_or_initialize(block.down).register_hook(
            Doubling(), "twice"
        ),
        False,
    ),
    "a forward replaced inside": (own_forward, False),
    "a parametrisation": (lambda block: parametrizations.weight_norm(block.down), False),
    "pruning": (lambda block: prune.l1_unstructured(block.down, "weight", 0.5), False),
    "a tensor subclass": (tagged, False),
    "another class": (lambda block: setattr(block, "__class__", Louder), False),
    "training mode, where it is read": (lambda block: setattr(block, "activation", TrainsLouder()), False),
}


def _mask(x):
    return (torch.arange(x.shape[1], device=x.device) % 2).to(x.dtype)[:, None]


def _under(context, block, *args):
    with context:
        return block(*args)


CALL = {
    # Still compiled
    "as built": (lambda block, x, c: block(x, context=c), True),
    "positional for keyword": (lambda block, x, c: block(x, c), True),
    "keywords in another order": (lambda block, x, c: block(context=c, x=x), True),
    "defaults spelt out": (lambda block, x, c: block(x, c, 1.0, mask=None), True),
    "a transposed input": (lambda block, x, c: block(x.mT.contiguous().mT, c), True),
    "a sliced input": (lambda block, x, c: block(x.repeat(1, 2, 2)[:, ::2, 1 : 1 + toys.WIDTH], c), True),
    "a misaligned input": (
        lambda block, x, c: block(torch.cat([x[0, 0, :1], x.flatten()])[1:].view_as(x), c),
        True,
    ),
    "an expanded input": (lambda block, x, c: block(x, c[:, :1].expand_as(c)), True),
    "one tensor twice": (lambda block, x, c: block(c, c), True),
    "inference mode": (lambda block, x, c: _under(torch.inference_mode(), block, x, c), True),
    "a default device": (lambda block, x, c: _under(torch.device(toys.DEVICE), block, x, c), True),
    "another factor": (lambda block, x, c: block(x, c, 0.5), True),
    "an int for a factor": (lambda block, x, c: block(x, c, 2), True),
    # Eager
    "batch 2": (lambda block, x, c: block(torch.cat([x, -x]), torch.cat([c, -c])), False),
    "another text length": (lambda block, x, c: block(x, c[:, :3]), False),
    "above the range": (lambda block, x, c: block(x.repeat(1, 9, 1), c), False),
    "below the range": (lambda block, x, c: block(x[:, :1], c), False),
    "no tokens": (lambda block, x, c: block(x[:, :0], c), False),
    "another rank": (lambda block, x, c: block(x[0], c), False),
    "an input in another dtype": (lambda block, x, c: block(x, c.double()), False),
    "a bool": (lambda block, x, c: block(x, c, False), False),
    "a tensor for a number": (lambda block, x, c: block(x, c, torch.tensor(0.5)), False),
    "a tensor for None": (lambda block, x, c: block(x, c, mask=_mask(x)), False),
    "a lazily negated input": (lambda block, x, c: block(x, torch._neg_view(c)), False),
    "autocast": (lambda block, x, c: _under(torch.autocast(toys.DEVICE, torch.float16), block, x, c), False),
    "gradients": (
        lambda block, x, c: torch.autograd.grad(block(y := x.clone().requires_grad_(), c).sum(), y)[0],
        False,
    ),
    "vmap": (lambda block, x, c: torch.vmap(block)(x[None], c[None]), False),
    "forward-mode gradients": (lambda block, x, c: torch.func.jvp(block, (x, c), (x, c))[1], False),
}
