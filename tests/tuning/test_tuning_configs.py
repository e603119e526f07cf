"""Bounds and options that are refused before anything is built."""

import pytest

from aotpress import ConfigError, SetupError
from aotpress.building.checks import preflight
from aotpress.building.checks.estimate import estimate
from aotpress.config import parse_config, read_config
from aotpress.environment import Environment
from aotpress.events import Log
from without_gpu.sm120 import SM120

A100 = Environment(torch="2.11.0", cuda="13.0", architecture="sm80", hardware="A100")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gate.psnr = 'high'", "gate.psnr"),
        ("gate.psnr = nan", "gate.psnr"),
        ("gate.psnr = inf", "gate.psnr"),
        ("gate.psnr = true", "write a number"),
        ("gate.ssim = 80", "gate.ssim"),
        ("gate.ssim = nan", "gate.ssim"),
        ("tuning.cache = 14", "a share between 0 and 1"),
        ("tuning.sparsity = '25%'", "a share between 0 and 1"),
        ("tuning = { sparsity = 0.25, cache = true }", "nothing is searched"),
        ("tuning.prompts = ['one']", "tuning.prompts"),
        ("tuning.enabled = false", "Use the precision `tuned`"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(ConfigError) as caught:
        parse_config(f"extends = 'flux-dev-tuned'\n{text}", "mine")
    assert message in str(caught.value)


def test_it_keeps_the_models_dtype_and_leaves_out_what_the_gpu_lacks():
    assert read_config("tiny-flux-tuned").dtype == "float32"
    config = read_config("flux-dev-tuned")
    assert [config.fitted_to(each).plan.label for each in (SM120, A100)] == [
        "int8 + FP8 + 8-bit attention",
        "",
    ]
    preflight.check(config, config.build_key(), preflight.Machine("it", A100), preflight.Requirements())


def test_sparsity_that_is_insisted_on_needs_the_gpu_for_it():
    config = parse_config("extends = 'flux-dev-tuned'\ntuning.sparsity = true", "mine")
    with pytest.raises(SetupError, match="sm89 or newer"):
        preflight.check(config, config.build_key(), preflight.Machine("it", A100), preflight.Requirements())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends = 'tiny-flux-tuned'\ntuning.sparsity = 0.5", "does not take heads of width 16"),
        ("extends = 'tiny-flux-tuned'\ntuning.cache = true\ntargets = ['transformer']", "one graph"),
        ("extends = 'tiny-fibo2-tuned'\ntuning.cache = 0.5", "cannot have `tuning.cache`"),
    ],
)
def test_an_option_that_the_model_cannot_take(text, message):
    with pytest.raises(ConfigError, match=message):
        preflight.measure(parse_config(text, "mine"), Log("mine", print))


def test_a_search_asks_for_more_quota_in_calls_that_are_no_longer():
    fast, tuned = (
        estimate(each, each.build_key()) for each in map(read_config, ("flux-dev-fast", "flux-dev-tuned"))
    )
    assert (tuned.seconds, tuned.longest_part) == (4 * fast.seconds, fast.longest_part)
