"""A `load` that quantises is right after any kind of offloading, or leaves the model as it was."""

import accelerate
import pytest
import torch
from diffusers.hooks import apply_group_offloading, apply_layerwise_casting

import aotpress
import toys

HERE, HOST = torch.device(toys.DEVICE), torch.device("cpu")


def by_blocks(model, **options):
    apply_group_offloading(model, HERE, HOST, "block_level", num_blocks_per_group=1, **options)


def on_a_stream(model, _):
    # diffusers waits for its copies only in a model that has a tensor outside its blocks.
    model.register_buffer("outside", torch.zeros(1))
    by_blocks(model, use_stream=True)


KINDS = {
    "blocks": (lambda model, _: by_blocks(model), True),
    "the whole model": (lambda model, _: accelerate.cpu_offload_with_hook(model, HERE), True),
    "blocks to disk": (lambda model, folder: by_blocks(model, offload_to_disk_path=folder), False),
    "layers to disk": (
        lambda model, folder: apply_group_offloading(
            model, HERE, HOST, "leaf_level", offload_to_disk_path=folder
        ),
        False,
    ),
    "accelerate's layers": (lambda model, _: accelerate.cpu_offload(model, HERE), False),
    "accelerate's blocks to disk": (
        lambda model, folder: accelerate.disk_offload(model, folder, HERE, preload_module_classes=["Block"]),
        False,
    ),
    "casting": (lambda model, _: apply_layerwise_casting(model, torch.bfloat16, torch.float32), False),
    "blocks on a stream": (on_a_stream, False),
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("int8"), toys.stack()
    aotpress.publish(model, toys.examples(model), name="int8", to=folder, quantize="int8")
    return folder


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.cuda] * ("stream" in each)) for each in KINDS]
)
def test_offloading_before_a_load_that_quantises(store, tmp_path, name):
    (offload, is_quantised), model, call = KINDS[name], toys.stack(), toys.inputs()
    offload(model, str(tmp_path))
    with torch.no_grad():
        expected, report = model(*call), aotpress.load(model, store)
        torch.testing.assert_close(model(*call), expected, atol=0.05 * is_quantised, rtol=0)
    assert report.compiled_calls == 3 * is_quantised
    assert (type(model.blocks[0].up.weight).__name__ == "QuantizedWeight") == is_quantised
    assert is_quantised or ("offloaded" if name != "casting" else "not patched") in report.reasons[0]
