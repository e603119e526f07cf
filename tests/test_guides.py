"""docs/extending.md, followed word for word in a copy of the checkout."""

import json
import re
import shutil
import textwrap

import pytest

import aotpress
from processes import SUPPORT, TESTS, cli, printed_json, python

CHECKOUT = TESTS.parent
CONFIG = "extends = 'tiny-flux'\ntargets = ['transformer.norm_out']\naxes = {}\nlora = false\n"


@pytest.fixture
def checkout(tmp_path):
    for folder in ("compile", "models"):
        shutil.copytree(CHECKOUT / folder, tmp_path / folder)
    return tmp_path


def follow(title, checkout):
    """Writes the guide's one new file and its one line of registration. Returns the new file."""
    section = (CHECKOUT / "docs" / "extending.md").read_text().split(f"## {title}\n")[1].split("\n## ")[0]
    code, line = map(textwrap.dedent, re.findall(r"```(?:python|toml)\n(.*?) *```", section, re.DOTALL))
    (file := checkout / re.search(r"Write `(\S+)`", section)[1]).write_text(code)
    table, path = re.search(r"Add this line to `(\w+)` in `(\S+)`", section).groups()
    registry = checkout / path
    assert line.count("\n") == 1
    registry.write_text(registry.read_text().replace(f"\n{table} = {{\n", f"\n{table} = {{\n    {line}"))
    return file


def command(checkout, *arguments):
    return cli(*arguments, "--to", checkout / "store", "--json", PYTHONPATH=checkout / "compile")


def round_trip(checkout, config):
    arguments = (SUPPORT / "round_trip.py", config, checkout / "store", "{}")
    trip = printed_json(python(*arguments, PYTHONPATH=checkout / "compile"))
    assert trip["compiled_calls"] > trip["eager_calls"] == 0
    assert trip["contrast"] > 1
    return trip


def manifest(checkout):
    return json.loads(next(checkout.glob("store/mine*/*/manifest.json")).read_text())


def test_adding_a_pass_and_then_improving_it(checkout):
    file = follow("Adding a pass", checkout)
    (config := checkout / "mine.toml").write_text(CONFIG)

    build = command(checkout, "build", config)
    assert printed_json(build)[0]["status"] == "published"
    assert "matches by pass: decompose_silu 1," in build.stderr
    assert manifest(checkout)["graphs"][0]["matches"]["decompose_silu"] == 1
    assert printed_json(command(checkout, "list", config))[0]["faster_build"] is None

    file.write_text(file.read_text().replace("version = 1", "version = 12"))
    (row,) = printed_json(command(checkout, "list", config))
    assert row["status"] == "published"
    assert "A faster build exists, with a better decompose_silu pass" in row["faster_build"]
    assert round_trip(checkout, config)["maxdiff"] <= 1


def test_adding_a_scheme(checkout):
    follow("Adding a quantisation scheme", checkout)
    (config := checkout / "mine.toml").write_text(f"{CONFIG}quantize = 'int8_group'\ndtype = 'bf16'")

    assert printed_json(command(checkout, "build", config))[0]["status"] == "published"
    (graph,) = manifest(checkout)["graphs"]
    assert manifest(checkout)["quantization"] == {"transformer.norm_out": "int8_group"}
    assert not graph["matches"].keys() & {"dequantize_int8", "fp8_matmul"}
    assert {check["reference"] for check in graph["checks"]} == {"float32"}
    assert 1e-3 < graph["quantization_error"] < 0.05
    trip = round_trip(checkout, config)
    assert trip["error"] <= 2 * trip["eager_error"] < trip["contrast"] / 10  # the gate's rule, on the picture

    config.write_text(f"{CONFIG}dtype = 'bf16'")
    pipe = aotpress.from_config(config)  # this process does not have the scheme
    report = aotpress.load(pipe, checkout / "store")
    assert "no quantisation scheme named 'int8_group'. Upgrade aotpress" in report.reasons[0]
    assert (report.patched, type(pipe.transformer.norm_out.linear.weight).__name__) == ([], "Parameter")


def test_adding_an_attention_backend(checkout):
    follow("Adding an attention backend", checkout)
    (config := checkout / "mine.toml").write_text(
        CONFIG.replace("transformer.norm_out", "transformer.single_transformer_blocks.*.attn")
        + "attention = 'half_kv'"
    )

    assert printed_json(command(checkout, "build", config))[0]["status"] == "published"
    (graph,) = manifest(checkout)["graphs"]
    assert (manifest(checkout)["attention"], graph["quantized_attention"]) == ("half_kv", [0])
    assert len(graph["attention_checks"]) == 2
    assert 1e-5 < graph["quantization_error"] < 1e-2  # of rounding to float16, and far above float32's

    config.write_text(CONFIG)
    pipe = aotpress.from_config(config)  # this process does not have the backend
    report = aotpress.load(pipe, checkout / "store", strict=True)
    pipe("A", height=32, width=32, max_sequence_length=16, num_inference_steps=1)
    assert report.compiled_calls == 2


def test_adding_a_precision(checkout):
    follow("Adding a precision", checkout)
    (checkout / "mine.toml").write_text(CONFIG)

    (row,) = printed_json(command(checkout, "build", checkout / "mine-small.toml"))
    assert (row["name"], row["status"]) == ("mine-small", "published")
    assert manifest(checkout)["quantization"] == {"transformer.norm_out": "int8"}
    assert "flux-dev-small" in [each["name"] for each in printed_json(command(checkout, "list"))]
