"""A quantised model is an ordinary model."""

import ast
import copy
import io

import pytest
import torch
from accelerate import cpu_offload
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save
from torch import nn

import aotpress
import loras
import toys
from aotpress.bench.torchao_weights import torchao_weights
from aotpress.config import read_config
from aotpress.core.modules.components import named_modules
from aotpress.core.modules.structure import Structure
from aotpress.precision import chunks
from aotpress.precision.apply import quantize, swap
from aotpress.precision.schemes import SCHEMES, scheme
from fakes.zerogpu import PREAMBLE, FakeScheduler
from processes import SMALL_WAN, SUPPORT, python

each_scheme = pytest.mark.parametrize("name", SCHEMES)


def quantized(name, bias=True):
    """A layer, and an ordinary one with the same values."""
    torch.manual_seed(0)
    twin = copy.deepcopy(layer := nn.Linear(32, 48, bias).bfloat16())
    quantize({"": layer}, {"": name})
    twin.weight.data = layer.weight.dequantize()
    return layer, twin


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assert_alike(layer, twin):
    x = torch.randn(3, 32, dtype=twin.weight.dtype, device=twin.weight.device)
    torch.testing.assert_close(layer(x), twin(x))


@given(name=st.sampled_from(list(SCHEMES)), size=st.sampled_from([0, 1e-9, 1, 1e30]), rows=st.integers(1, 40))
def test_each_value_is_within_half_a_step_in_any_chunks(name, size, rows):
    weight = size * torch.randn(48, 16, generator=torch.Generator().manual_seed(rows))
    before = weight.clone()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "_MAX_ON_A_CPU", 16 * rows)
        error = (scheme(name).quantized(weight).dequantize() - weight).abs()
    largest = weight.abs().amax(1, keepdim=True)
    assert (error <= (largest / 253 if name == "int8" else weight.abs() / 16 + largest * 3e-6)).all()
    assert torch.equal(weight, before)


@each_scheme
@pytest.mark.parametrize("bias", [True, False])
def test_it_is_cast_moved_copied_and_compiled(name, bias):
    layer, twin = quantized(name, bias)
    stored = {key: (each.dtype, each.clone()) for key, each in layer.named_buffers()}
    assert all(type(each) in (torch.Tensor, nn.Parameter) for each in (*layer.parameters(), *layer.buffers()))
    for each in (
        copy.deepcopy(layer),
        saved_and_loaded(layer),
        torch.compile(layer, backend="eager", fullgraph=True),
    ):
        assert_alike(each, twin)
    assert_alike(layer.to(toys.DEVICE), twin.to(toys.DEVICE))
    assert layer.half().weight.dtype == torch.float16
    layer.to("cpu", torch.bfloat16)
    for key, each in layer.named_buffers():
        assert each.dtype == stored[key][0] and torch.equal(each.float(), stored[key][1].float())
    assert (layer.to("meta").weight.device.type, layer.weight.shape) == ("meta", (48, 32))


@each_scheme
def test_its_state_dict_is_an_ordinary_one(name):
    layer, twin = quantized(name)
    (plain := nn.Linear(32, 48).bfloat16()).load_state_dict(saved_and_loaded(layer.state_dict()))
    assert_alike(plain, twin)
    with pytest.raises((ValueError, aotpress.LoadError)):  # never the 8-bit values in place of the weight
        save(layer.state_dict())

    other = nn.Linear(32, 48).bfloat16()
    layer.load_state_dict(other.state_dict())
    quantize({"": other}, {"": name})
    assert_alike(layer, other)
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        layer.load_state_dict(nn.Linear(16, 48).state_dict())
    layer.weight = twin.weight
    assert (type(layer), list(layer.buffers()), list(layer.state_dict())) == (
        nn.Linear,
        [],
        ["weight", "bias"],
    )


WRITES = [
    lambda weight: weight.add_(1),
    lambda weight: weight.data.__iadd__(1),
    lambda weight: setattr(weight, "data", weight + 1),
    lambda weight: weight.detach().copy_(torch.ones(48, 32)),
    lambda weight: weight.__setitem__(0, 1),
    lambda weight: weight.data[:, :4].T.mul_(2),
    lambda weight: torch.ones(48, 32, out=weight),
    nn.init.zeros_,
    nn.init.normal_,
]


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_its_weight_is_never_lost(write):
    layer, twin = quantized("int8")
    with pytest.raises(aotpress.LoadError, match="cannot be changed in place"):
        write(layer.weight)
    assert_alike(layer, twin)


@each_scheme
def test_it_has_the_fingerprint_that_torchao_gives_it(name):
    config = read_config("tiny-flux").model_copy(update={"quantize": {"targets": name}})
    ours, theirs = (aotpress.from_config("tiny-flux").to(torch.bfloat16) for _ in range(2))
    swap(dict(torchao_weights(theirs, config)))
    quantize(named_modules(ours), {"transformer.transformer_blocks": name})
    found = [Structure(each.transformer.transformer_blocks[0]) for each in (ours, theirs)]
    assert found[0].entries == found[1].entries
    assert found[0].bindings.paths == found[1].bindings.paths != []


@pytest.mark.parametrize("how", ["model", "sequential", "leaf_level", "disk"])
def test_it_is_offloaded_afterwards(how, tmp_path):
    twins = loras.Twins("tiny-wan")
    twins.do(lambda pipe: quantize(named_modules(pipe), read_config("tiny-wan").quantize))
    device = torch.device(toys.DEVICE)
    if how == "model":
        twins.ours.enable_model_cpu_offload(device=device)
    elif how == "sequential":
        cpu_offload(twins.ours.transformer, device, offload_buffers=True)
    elif how == "disk":
        twins.ours.transformer.enable_group_offload(
            device, num_blocks_per_group=1, offload_to_disk_path=str(tmp_path)
        )
    else:
        twins.ours.transformer.enable_group_offload(device, offload_type=how)
    twins.compare()


def test_a_text_encoder_that_is_saved_loads_back(tmp_path):
    encoder, ids = aotpress.from_config("tiny-wan", device="cpu").text_encoder, torch.arange(9)[None]
    encoder.tie_weights()
    quantize(dict(encoder.named_modules()), {"": "int8"})
    encoder.save_pretrained(tmp_path)
    torch.testing.assert_close(type(encoder).from_pretrained(tmp_path)(ids)[0], encoder(ids)[0])


def test_one_expert_alone_is_told_of_the_text_encoder(built):
    pipe, store = aotpress.from_config("tiny-wan"), built(SMALL_WAN)[0]
    (reason,) = aotpress.load(pipe.transformer, store, strict=True).reasons
    assert "also quantises the pipeline's `text_encoder`, which" in reason
    assert aotpress.load(pipe, store, strict=True).reasons == []


@pytest.mark.skipif(toys.DEVICE != "cpu", reason="it runs the package on the CPU")
def test_any_order_around_load_on_zerogpu(built):
    script = PREAMBLE + (SUPPORT / "quantized_orders.py").read_text()
    with FakeScheduler() as scheduler:
        space = python("-c", script, built(SMALL_WAN)[0], **scheduler.variables)
    assert space.returncode == 0, space.stderr[-6000:]
    seen = ast.literal_eval(space.stdout.splitlines()[-1])
    assert seen["refused"] >= 4 and seen["all compiled"] >= 9


def test_fp8_and_fluxs_own_lora_checks_on_zerogpu():
    script = """
import torch, aotpress, loras
from aotpress.core.modules.components import named_modules
from aotpress.precision.apply import quantize
from spaces.zero.torch import patching

pipe = aotpress.from_config("tiny-flux").to(torch.bfloat16)
layer, before = pipe.transformer.transformer_blocks[0].ff.net[2], patching.size()
expected = layer.weight.float().cpu()
quantize(named_modules(pipe), {"transformer": "fp8"})
assert patching.size() < before, "the former weights would be packed too"
type(pipe)(**pipe.to("cuda").components).to("cuda")
pipe.load_lora_weights(loras.state_dict(pipe.transformer, 0))
error = float((layer.weight.float() - expected).norm() / expected.norm())
print(pipe.transformer.dtype, layer.weight.device, error < 0.04)
"""
    with FakeScheduler() as scheduler:
        space = python("-c", PREAMBLE + script, **scheduler.variables)
    assert space.stdout.endswith("torch.bfloat16 cuda:0 True\n"), space.stderr[-4000:]
