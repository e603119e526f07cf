"""`estimate` says what a request will do. How long it takes itself is for benchmarks/interfaces.py."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from diffusers import FluxImg2ImgPipeline
from PIL import Image

import aotpress
import toys
from aotpress.serving.estimate.decoder import decoder_timed
from aotpress.serving.estimate.dry_run import DryRun, Work
from aotpress.serving.estimate.measurements import CAPACITY, Measurements
from processes import TESTS

CALL = {"prompt": "a boat", "height": 32, "width": 32, "num_inference_steps": 2, "max_sequence_length": 24}
PICTURE = Image.linear_gradient("L").convert("RGB")


@pytest.fixture
def flux(built):
    aotpress.load(pipe := aotpress.from_config("tiny-flux"), built("tiny-flux")[0])
    return pipe


def agrees(pipe, **call):
    """Gives the estimate, and fails unless the request then does what that says."""
    found, report = aotpress.estimate(pipe, **call), aotpress.report(pipe)
    compiled, eager = report.compiled_calls, report.eager_calls
    foreseen = DryRun(pipe).run((), call).work.calls
    pipe(**call)
    assert found.compiled == (report.eager_calls == eager and not report.unserved), found
    assert bool(found.reasons) != found.compiled
    if found.compiled:
        assert foreseen == report.compiled_calls - compiled
    return found


def test_it_is_right_about_random_requests(flux):
    draw = random.Random(0)
    ranges = {"height": (16, 48, 96), "width": (16, 64, 80), "num_images_per_prompt": (1, 2, 5)}
    ranges |= {"num_inference_steps": (1, 3), "max_sequence_length": (8, 77), "prompt": ("a", ["a", "b"])}
    found = [agrees(flux, **{name: draw.choice(each) for name, each in ranges.items()}) for _ in range(20)]
    assert {each.compiled for each in found} == {True, False}
    assert all(each.seconds > 0 for each in found)
    assert [each.measured for each in found] == list(range(20))


def test_it_follows_a_text_encoder_that_is_patched(tmp_path):
    pipe = aotpress.from_config("tiny-flux")
    examples = [lambda: pipe(**CALL)]
    aotpress.publish(
        pipe, examples, name="t5", to=tmp_path, targets=["text_encoder_2.encoder.block.0.layer.1"]
    )
    aotpress.load(pipe, tmp_path)
    assert [agrees(pipe, **CALL | {"max_sequence_length": each}).compiled for each in (24, 8)] == [
        True,
        False,
    ]


def test_it_follows_a_vae_with_a_cache_and_both_experts(built):
    config = TESTS / "support" / "tiny-wan.toml"
    aotpress.load(pipe := aotpress.from_config(config), built(config)[0])
    call = CALL | {"image": PICTURE, "width": 48, "num_frames": 9, "num_inference_steps": 4}
    assert agrees(pipe, **call).compiled
    assert "WanEncoder3d cannot run compiled" in agrees(pipe, **call | {"height": 144}).reasons[0]
    pipe.transformer_2.blocks[0].ffn.register_forward_hook(lambda *args: args[-1] * 2)
    assert not agrees(pipe, **call).compiled


def test_it_sees_another_pipeline_and_a_change_to_the_model(flux):
    sibling = FluxImg2ImgPipeline(**flux.components)
    assert agrees(sibling, **CALL | {"image": PICTURE, "num_inference_steps": 5, "strength": 0.6}).compiled
    assert agrees(flux, **CALL).compiled
    hook = flux.transformer.transformer_blocks[1].ff.register_forward_hook(lambda *args: args[-1] * 2)
    changed = agrees(flux, **CALL)
    assert (changed.compiled, changed.seconds) == (False, None)
    assert "The time is not known" in changed.reasons[-1]
    hook.remove()
    assert agrees(flux, **CALL).compiled


def test_it_changes_nothing(flux):
    def picture():
        torch.manual_seed(0)
        yield
        yield flux(**CALL, output_type="pt").images

    plain, calls, generator = list(picture())[1], [], torch.Generator().manual_seed(1)
    next(second := picture())
    state, before = generator.get_state(), str(aotpress.report(flux))
    aotpress.estimate(flux, **CALL | {"height": 64}, generator=generator, callback_on_step_end=calls.append)
    assert (calls, str(aotpress.report(flux))) == ([], before)
    assert torch.equal(generator.get_state(), state)
    assert torch.equal(next(second), plain)


def test_where_it_cannot_know_it_says_so(flux, toy_store):
    refused = aotpress.estimate(flux, **CALL | {"max_sequence_length": 9999})
    assert (refused.compiled, refused.seconds) == (None, None)
    assert "max_sequence_length" in refused.reasons[0]
    unloaded = aotpress.estimate(toys.stack(), *toys.inputs())
    assert (unloaded.compiled, "aotpress.load" in unloaded.reasons[0]) == (False, True)

    aotpress.load(model := toys.stack(), toy_store)
    assert [aotpress.estimate(model, *toys.inputs(each)).compiled for each in (32, 33)] == [True, False]


def test_compiled_requests_correct_the_seconds_of_an_eager_one(flux):
    compiled, eager = (DryRun(flux).run((), CALL | {"height": each}).work for each in (32, 512))
    assert (bool(compiled.calls), bool(eager.calls)) == (True, False)
    measurements = Measurements()
    for steps in range(1, 6):
        work = Work(steps * compiled.module_seconds, calls=57)
        measurements.add(work, 3 * work.module_seconds)
    assert measurements.seconds(eager) == pytest.approx(3 * eager.module_seconds, rel=0.25)


def test_long_requests_tell_what_the_decoder_costs_in_a_short_one():
    """Their own errors are larger than the decoder's whole share."""
    measurements = Measurements()
    for decoded, error in ((1e4, 1), (1e4, 0.95), (2e4, 1), (4e4, 1.1), (1e4, 0.97)):
        measurements.add(Work(3, 1000, decoded), 3 * error + 1e-6 * decoded, 1e-6 * decoded)
    assert measurements.seconds(Work(0.3, 100, 1e5)) == pytest.approx(0.4, rel=0.25)


def test_only_the_requests_own_decoding_is_timed_and_no_hook_stays(flux):
    decode = partial(flux.vae.decode, torch.zeros(1, 4, 8, 8, device=flux.device))
    with decoder_timed(flux) as seconds, ThreadPoolExecutor() as pool:
        pool.submit(decode).result()
        torch.compile(decode, backend="eager", fullgraph=True)()
        assert seconds == []
        flux(**CALL)
    assert [each > 0 for each in seconds] == [True]
    assert not flux.vae.decoder._forward_hooks | flux.vae.decoder._forward_pre_hooks


def test_what_forks_measure_corrects_the_seconds():
    def seconds(work):
        return 2.5 + 1.4 * work.module_seconds + 1e-4 * work.calls + 2e-6 * work.decoded

    draw, measurements = random.Random(0), Measurements()
    works = [Work(draw.uniform(0.2, 9), 57 * draw.randint(4, 50), draw.uniform(2e4, 1e6)) for _ in range(25)]
    assert measurements.seconds(works[0]) == works[0].module_seconds
    for work in works[:5]:
        if not (worker := os.fork()):
            try:
                measurements.add(work, seconds(work), 2e-6 * work.decoded)
            finally:
                os._exit(0)
        os.waitpid(worker, 0)
    assert [measurements.seconds(each) for each in works] == pytest.approx(
        list(map(seconds, works)), rel=0.25
    )
    for work in works * 2:
        measurements.add(work, 1)
    assert len(measurements) == CAPACITY
