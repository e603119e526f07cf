"""`-fp8` and `-fast` are defined once, and every config has them."""

import json

import pytest

import aotpress
import toys
from aotpress import ConfigError
from aotpress.config import model_files, parse_config, portable_files, read_config, shipped
from aotpress.format.manifest import Manifest
from aotpress.precision.plan import PrecisionPlan
from aotpress.precision.presets import split_name

MINE = """\
description = "Mine"
model = "owner/model"
dtype = "float16"
quantize.targets.norm = "none"
examples = [{ prompt = "a" }]

[precisions.fp8]
gpu.seconds = 77
quantize."targets.ff" = "none"
"""
FP8 = {"targets": "fp8", "targets.ff": "none"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine.toml").write_text(MINE.replace("targets.norm", '"targets.norm"'))
    return tmp_path


def test_no_shipped_file_is_only_another_precision():
    assert not [name for name in model_files() if split_name(name)[1]]
    assert {"flux-dev-fp8", "flux-dev-fast"} < set(shipped())
    assert "sdxl-fp8" not in shipped()
    assert read_config("sdxl-fp8").plan.label == "FP8"


@pytest.mark.parametrize(
    ("precision", "label", "attention"), [("fp8", "FP8", "full"), ("fast", "FP8 + 8-bit attention", "8bit")]
)
def test_a_users_own_config_has_them(folder, precision, label, attention):
    (folder / "child.toml").write_text(f"extends = 'mine-{precision}.toml'")
    (folder / "keyed.toml").write_text(f"extends = 'mine.toml'\nprecision = '{precision}'")
    config = read_config(folder / f"mine-{precision}.toml")

    assert (config.name, config.dtype, config.gpu.seconds) == (f"mine-{precision}", "bfloat16", 77)
    assert config.plan == PrecisionPlan(quantization=FP8 | {"targets.norm": "none"}, attention=attention)
    assert config.plan.label == label
    assert config.description.startswith("Mine, in FP8")
    others = [read_config(folder / "child.toml"), read_config(folder / "keyed.toml")]
    others.append(parse_config(config.text, "mine", precision))
    others.append(parse_config(portable_files(config)[f"{config.name}.toml"].decode(), "written-out"))
    assert [each.settings() for each in others] == [config.settings()] * 4


def test_an_exception_in_unquoted_keys_stays():
    assert parse_config(MINE, "mine", "fp8").quantize == FP8 | {"targets.norm": "none"}


def test_a_precision_is_not_laid_over_a_config_twice(folder):
    (folder / "child.toml").write_text("extends = 'mine-fp8.toml'\nquantize.'targets.ff' = 'int8'")
    assert read_config(folder / "child-fast.toml").quantize["targets.ff"] == "int8"
    (folder / "child.toml").write_text("extends = 'mine-fast.toml'")
    with pytest.raises(ConfigError, match="is in the precision fast, so it cannot be in fp8"):
        read_config(folder / "child-fp8.toml")


def test_a_file_with_the_whole_name_comes_first(folder):
    (folder / "mine-fp8.toml").write_text("extends = 'mine.toml'\nquantize = 'int8'")
    assert read_config(folder / "mine-fp8.toml").plan.label == "int8"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("precision = 'fp9'", "no precision named 'fp9'. Did you mean `fp8`?"),
        ("precisions.fsat.lora = false", "Did you mean `fast`?"),
        ("precisions.fp8.setup = 'a.py:f'", "a precision has no key `setup`"),
        ("precisions.fp8.quantise = 'fp8'", "Did you mean `quantize`?"),
        ("precisions = 1", "in `precisions`"),
        ("attention = 'sage'", "no attention backend named 'sage'"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(ConfigError) as caught:
        parse_config(f"extends = 'flux-dev'\n{text}", "mine", "fp8")
    assert message in str(caught.value)


def changed(toy_package, change):
    file = toy_package[0] / "manifest.json"
    change(manifest := json.loads(file.read_text()))
    file.write_text(json.dumps(manifest))
    return file


def test_a_manifest_of_the_second_release_gets_its_plan(toy_package):
    def as_released(manifest):
        del manifest["attention"], manifest["lossy"]
        manifest["graphs"][0]["quantized_attention"] = [0]

    assert toy_package[1].label == ""
    assert Manifest.read(changed(toy_package, as_released)).label == "8-bit attention"


def test_a_loader_refuses_a_lossy_option_that_it_does_not_know(toy_package):
    file = changed(toy_package, lambda manifest: manifest.update(lossy={"step_cache": {"threshold": 0.1}}))
    report = aotpress.load(toys.stack(), file.parents[2])
    assert report.patched == []
    assert "no lossy option named 'step_cache'. Upgrade aotpress" in report.reasons[0]


def test_fast_has_the_whole_pipeline_in_8_bits_and_fp8_leaves_the_rest_alone():
    paths = ("targets.norm1", "text_encoder_2")
    rules = [list(map(read_config(f"flux-dev-{each}").quantize.get, paths)) for each in ("fp8", "fast")]
    assert rules == [["none", None], ["int8", "int8"]]


def test_the_axes_of_a_text_encoder_take_the_place_of_the_denoisers():
    config = read_config("flux-dev-fast")
    assert set(config.axes_of("text_encoder_2.encoder.block.3")) == {
        "prompt_tokens",
        "prompts",
        "text_tokens",
    }
    assert set(config.axes_of("transformer.transformer_blocks.3")) == {"image_tokens", "text_tokens", "batch"}
