"""A loaded pipeline converts its pictures on the GPU, and each value is the one that diffusers gives."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers.video_processor import VideoProcessor
from hypothesis import given
from hypothesis import strategies as st

import aotpress
from aotpress.serving import postprocessing
from toys import DEVICE


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:'mode' parameter")
@given(
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    output_type=st.sampled_from(["pil", "np", "pt"]),
    channels=st.sampled_from([3, 3, 1, 4]),
    normalize=st.booleans(),
    first=st.sampled_from([0.0, torch.nan]),
)
def test_the_values_are_the_same(dtype, output_type, channels, normalize, first):
    ours, theirs = (VideoProcessor(do_normalize=normalize) for _ in range(2))
    postprocessing.install(SimpleNamespace(video_processor=ours))
    video = torch.linspace(-1.2, 1.2, 2 * channels * 3 * 1020).view(2, channels, 3, 20, 51).to(DEVICE, dtype)
    video[0, 0, 0, 0, 0] = first
    before = video.clone()
    actual, expected = (each.postprocess_video(video, output_type) for each in (ours, theirs))
    if output_type == "pt":
        actual, expected = actual.float().cpu(), expected.float().cpu()
    np.testing.assert_array_equal(np.array(actual), np.array(expected), strict=True)
    torch.testing.assert_close(video, before, equal_nan=True)


@pytest.mark.parametrize("step", ["postprocess", "pt_to_numpy"])
@pytest.mark.parametrize("subclass", [False, True])
def test_a_video_goes_through_a_step_that_the_program_has_replaced(step, subclass):
    def replacement(*_, **__):
        return np.full((2, 4, 4, 3), 7)

    processor = type("Mine", (VideoProcessor,), {step: replacement})() if subclass else VideoProcessor()
    postprocessing.install(pipe := SimpleNamespace(video_processor=processor))
    vars(processor).update({} if subclass else {step: replacement})
    assert (processor.postprocess_video(torch.zeros(1, 3, 2, 4, 4)) == 7).all()
    postprocessing.remove(pipe)
    assert "postprocess_video" not in vars(processor)


@pytest.mark.parametrize("name", ["postprocess", "postprocess_video"])
def test_a_subclass_keeps_its_own_parameters_and_defaults(name):
    def own(self, frames, output_type="latent", gain=1):
        return output_type, gain

    postprocessing.install(
        SimpleNamespace(processor=(mine := type("Mine", (VideoProcessor,), {name: own})()))
    )
    assert getattr(mine, name)(frames=None) == ("latent", 1)
    assert getattr(mine, name)(None, "np", 2) == ("np", 2)


def test_load_installs_it_and_the_programs_own_steps_still_run(built):
    pipe, image = aotpress.from_config("tiny-flux"), torch.zeros(1, 3, 4, 4)
    aotpress.load(pipe, built("tiny-flux")[0])
    assert pipe.image_processor.postprocess(image, "np").flags.c_contiguous
    pipe.image_processor.numpy_to_pil = lambda _: "watermarked"
    assert pipe.image_processor.postprocess(image) == "watermarked"
    aotpress.unload(pipe)
    assert "postprocess" not in vars(pipe.image_processor)
