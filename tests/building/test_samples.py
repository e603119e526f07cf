"""The two samples: what they are of, and the bounds on them."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import aotpress
import toys
from aotpress import sources
from aotpress.building.samples import compared_samples, eager_sample
from aotpress.config import parse_config, read_config
from aotpress.environment import detect
from aotpress.events import Log
from aotpress.format.tuning import Quality
from aotpress.sources.samples import Sample, drawing
from processes import SMALL_WAN

LOG = Log("samples", print)


def workload(name):
    return sources.prepare(read_config(name), LOG).load(detect().device)


def test_a_quantised_configs_eager_sample_is_of_the_unquantised_model(built, tmp_path):
    store, package = built(SMALL_WAN)
    name = workload("tiny-wan").sample().save(tmp_path, "eager")
    assert (tmp_path / name).read_bytes() == (store / package.folder / "samples" / name).read_bytes()
    assert 20 < package.samples.psnr < 70  # the rounding of float32 alone gives over 80
    assert 0.9 < package.samples.ssim < 1


def test_psnr_and_ssim():
    picture = np.asarray(drawing(64, 48)) // 2
    darker, brighter, mirrored = (
        Sample([Image.fromarray(each)]) for each in (picture, picture + 5, picture[::-1])
    )
    assert (darker.psnr(darker), darker.ssim(darker)) == (None, 1)
    assert darker.psnr(brighter) == pytest.approx(20 * np.log10(255 / 5))
    assert darker.ssim(brighter) > 0.99 > 0.8 > darker.ssim(mirrored)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("spoil", "bounds", "reason"),
    [
        (lambda layer: layer.bias[0].fill_(torch.nan), None, "pixels that are NaN"),
        (lambda layer: layer.weight.zero_(), None, "has one colour"),
        (lambda layer: layer.bias.add_(0.1), Quality(psnr=40), r"has 2\d\.\d dB .* asks for 40"),
        (
            lambda layer: layer.weight.mul_(0.5),
            Quality(ssim=0.99),
            r"SSIM of 0\.\d+ .*`gate\.ssim` asks for 0\.99",
        ),
    ],
)
def test_a_spoilt_sample_fails(built, spoil, bounds, reason):
    (store, package), flux = built("tiny-flux"), workload("tiny-flux")
    eager = eager_sample(flux, LOG)
    with torch.no_grad():
        spoil(flux.model.vae.decoder.conv_out)
    with pytest.raises(aotpress.GateError, match=reason):
        compared_samples(flux, eager, package, bounds, store / package.folder, LOG)
    if not bounds:
        with pytest.raises(aotpress.GateError, match=reason):
            eager_sample(flux, LOG)


def test_in_8_bits_on_real_weights_a_broken_picture_fails_by_default(built, tmp_path):
    (store, exact), flux = built("tiny-flux"), workload("tiny-flux")
    eager, package = (
        eager_sample(flux, LOG),
        exact.model_copy(update={"quantization": {"text_encoder": "int8"}}),
    )
    arguments = (flux, eager, package)
    folder = shutil.copytree(store / package.folder, tmp_path / "package")
    assert compared_samples(*arguments, None, folder, LOG, is_trained=True).ssim > 0.99
    with torch.no_grad():
        flux.model.vae.decoder.conv_out.weight.neg_()
    with pytest.raises(aotpress.GateError, match="a picture of one colour would have"):
        compared_samples(*arguments, None, folder, LOG, is_trained=True)
    assert compared_samples(*arguments, Quality(psnr=1), folder, LOG, is_trained=True).psnr < eager.flat_psnr


def test_a_bound_on_what_quantising_costs(tmp_path):
    model, settings = toys.stack(), {"quantize": "int8", "gate": {"quantization_error": 1e-4}}
    with pytest.raises(aotpress.GateError, match=r"above `gate\.quantization_error` \(1\.00e-04\)"):
        aotpress.publish(model, toys.examples(model)[:1], name="toy", to=tmp_path, **settings)
    assert list(tmp_path.iterdir()) == []


def test_a_bound_that_could_never_fail_is_refused(tmp_path):
    with pytest.raises(aotpress.ConfigError, match="bounds nothing without `quantize`"):
        parse_config("extends = 'tiny-flux'\ngate.quantization_error = 0.1", "mine")
    with pytest.raises(aotpress.ConfigError, match="makes no samples"):
        aotpress.publish(toys.stack(), [print], name="toy", to=tmp_path, gate={"psnr": 30})
