"""`aotpress quantize`, and `from_quantized`."""

import shutil

import pytest
import torch
from huggingface_hub import HfApi
from safetensors.torch import load_file, save_file

import aotpress
from aotpress.building.checkpoint import write_checkpoint
from aotpress.config import read_config
from aotpress.core.modules.components import named_modules
from aotpress.events import Log
from aotpress.format.checkpoint import FILE
from aotpress.precision import chunks
from aotpress.precision.apply import quantize
from loras import Twins
from processes import SMALL_WAN
from toys import DEVICE


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    write_checkpoint(read_config("tiny-wan"), str(folder), False, Log("", print))
    return folder


@pytest.mark.skipif(DEVICE != "cpu", reason="random weights differ between devices")
def test_it_equals_what_load_makes_and_nothing_is_left_to_quantise(checkpoint, built, monkeypatch):
    twins = Twins("tiny-wan")
    quantize(named_modules(twins.eager), read_config("tiny-wan").quantize)
    monkeypatch.setattr(chunks, "quantize_in_chunks", None)
    twins.ours = twins.both[0] = aotpress.from_quantized(checkpoint)
    assert aotpress.load(twins.ours, built(SMALL_WAN)[0], strict=True).reasons == []
    twins.runs_compiled(num_inference_steps=4)
    twins.load_lora("style")
    twins.runs_compiled()
    with pytest.raises(aotpress.LoadError, match="Drop the `fuse_lora` line"):
        twins.ours.fuse_lora()
    with pytest.raises(OSError, match="no file named"):  # it would take the 8-bit values for weights
        type(twins.ours).from_pretrained(checkpoint)


def test_fp8_with_tied_weights_and_a_dtype_for_each_component(call, tmp_path):
    (file := tmp_path / "narrow.toml").write_text(
        'extends = "tiny-flux"\ndtype = "bfloat16"\ncomponents.vae.dtype = "float32"\n'
        'quantize = { targets = "fp8", text_encoder_2 = "int8" }'
    )
    code, printed, _ = call("quantize", file, "--to", tmp_path / "new")
    pipe, original = aotpress.from_quantized(printed.strip()), aotpress.from_config(file, device="cpu")
    assert (code, pipe.transformer.dtype, pipe.text_encoder.dtype, pipe.vae.dtype) == (
        0,
        *[torch.bfloat16] * 2,
        torch.float32,
    )
    ours, theirs = (each.transformer.transformer_blocks[1].ff.net[2].weight for each in (pipe, original))
    assert ours.qdata.dtype == torch.float8_e4m3fn and (ours - theirs).norm() < 0.04 * theirs.norm()


def without_a_tensor(folder, ending):
    tensors = load_file(file := folder / "transformer" / "quantized.safetensors")
    del tensors[next(key for key in tensors if key.endswith(ending))]
    save_file({key: each.clone() for key, each in tensors.items()}, file)


def changed(folder, old, new):
    (folder / FILE).write_text((folder / FILE).read_text().replace(old, new))


DAMAGE = [
    ("no quantised checkpoint", lambda folder: (folder / FILE).unlink()),
    ("cannot be read", lambda folder: (folder / FILE).write_text("{")),
    ("later format", lambda folder: changed(folder, '"format": 1', '"format": 2')),
    ("quantised as 'int4'", lambda folder: changed(folder, '"int8"', '"int4"')),
    ("not whole", lambda folder: (folder / "transformer" / "quantized.safetensors").write_bytes(b"12345678")),
    ("not whole", lambda folder: without_a_tensor(folder, ".scale")),
    ("lacks `.*bias`", lambda folder: without_a_tensor(folder, ".bias")),
]


@pytest.mark.parametrize(("cause", "damage"), DAMAGE)
def test_a_damaged_one_is_refused(checkpoint, tmp_path, cause, damage):
    damage(folder := shutil.copytree(checkpoint, tmp_path / "copy"))
    with pytest.raises(aotpress.StoreError, match=cause):
        aotpress.from_quantized(folder)


def test_nothing_is_overwritten(call, checkpoint, tmp_path):
    assert "is not empty" in call("quantize", "tiny-wan", "--to", checkpoint)[2]
    assert "quantises nothing" in call("quantize", "tiny-flux", "--to", tmp_path / "new")[2]
    assert list(tmp_path.glob("*new*")) == []


def test_a_repo_is_private_unless_asked_otherwise(call, hub, checkpoint):
    assert call("quantize", "tiny-wan", "--to", "me/wan-int8")[0] == 0
    assert HfApi().model_info("me/wan-int8").private
    assert "is not empty" in call("quantize", "tiny-wan", "--to", "me/wan-int8")[2]
    ours, theirs = (
        aotpress.from_quantized(each).transformer.state_dict() for each in ("me/wan-int8", checkpoint)
    )
    assert all(torch.equal(each, theirs[key]) for key, each in ours.items())

    HfApi().create_repo("me/open")
    assert "is public" in call("quantize", "tiny-wan", "--to", "me/open")[2]
    assert call("quantize", "tiny-wan", "--to", "me/open", "--public")[0] == 0
