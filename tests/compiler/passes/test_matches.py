"""How often each pass matches in each family. A count that falls after an upgrade is a lost fusion."""

import pytest
import torch

import aotpress
import toys
from aotpress import sources
from aotpress.building import workflow
from aotpress.compiler.capture.calls import capture
from aotpress.compiler.capture.targets import find_targets
from aotpress.compiler.passes import switched_on
from aotpress.compiler.quantize import quantized
from aotpress.config import parse_config, read_config
from aotpress.events import Log
from aotpress.store import open_store
from processes import SUPPORT, printed_json, python
from without_gpu import sm120

# Ten heads of the real width: the kernels and the split matmul take nothing narrower than 1,024.
_HEADS = "num_attention_heads = 10, attention_head_dim = 128"
WIDE = {
    "tiny-flux": f"{{ {_HEADS}, axes_dims_rope = [16, 56, 56], num_layers = 1, num_single_layers = 1 }}",
    "tiny-qwen": f"{{ {_HEADS}, axes_dims_rope = [16, 56, 56], num_layers = 1 }}",
    "tiny-wan": f"{{ {_HEADS}, ffn_dim = 2560, num_layers = 1 }}",
    "tiny-fibo2": "{ dim = 1280, n_heads = 10, axes_dims = [32, 48, 48], n_layers = 2, "
    "injection_layer_ids = [1] }",
}

# By pass, a count for each graph: FLUX's double and single block; Qwen's block without and with a text mask;
# Wan's block; and Fibo's refiner, plain and injection block, and the last two with masks.
_FLUX = {
    "rotary_flip": [2, 2],
    "fused_norm_rotary": [2, 2],
    "remove_dropout": [3, 0],
    "matmul_into_concat": [1, 0],
}
_QWEN = {
    "complex_rotary": [4, 4],
    "fused_norm_rotary": [6, 6],
    "remove_dropout": [3, 3],
    "matmul_into_concat": [1, 0],
}
_WAN = {"fused_norm_rotary": [2], "remove_dropout": [3]}
# Fibo is traced with a batch here, so of its gates only that of the cross-attention has one row.
_FIBO = {"complex_rotary": [2] * 5, "fused_norm_rotary": [2] * 5, "tanh_once": [0, 0, 1, 0, 1]}
MATCHES = {
    "tiny-flux": {
        "flux-dev": _FLUX | {"gelu_epilogue": [2, 1], "split_concat_matmul": [0, 1]},
        "flux-dev-fp8": _FLUX | {"fp8_matmul": [12, 5], "fused_fp8_quantization": [6, 2]},
    },
    "tiny-qwen": {
        "qwen-image": _QWEN | {"gelu_epilogue": [2, 2]},
        "qwen-image-fp8": _QWEN | {"fp8_matmul": [12, 12], "fused_fp8_quantization": [8, 8]},
    },
    "tiny-wan": {
        "wan22-i2v": _WAN | {"gelu_epilogue": [1], "dequantize_int8": [10]},
        "wan22-i2v-fp8": _WAN | {"fp8_matmul": [10], "fused_fp8_quantization": [6]},
    },
    "tiny-fibo2": {
        "fibo2": _FIBO,
        "fibo2-fp8": _FIBO | {"fp8_matmul": [7, 7, 11, 7, 11], "fused_fp8_quantization": [4, 2, 4, 2, 4]},
    },
}


def by_pass(graphs):
    names = dict.fromkeys(name for matches in graphs for name, count in matches.items() if count)
    return {name: [matches.get(name, 0) for matches in graphs] for name in names}


@pytest.mark.parametrize("family", MATCHES)
def test_a_family_traced_for_zerogpu(monkeypatch, family):
    def matches(group, attention=()):
        traced = sm120.traced(monkeypatch, group, config, attention)
        assert not any("// 128" in each for each in traced.signature().conditions)  # one tile will do
        if family == "tiny-flux":  # the norms that the kernel has replaced are not computed as well
            assert not traced._exported.graph.find_nodes(
                op="call_function", target=torch.ops.aten.rms_norm.default
            )
        return traced.matches

    text = f"extends = '{family}'\ndtype = 'bf16'\nrandom.transformer = {WIDE[family]}"
    config = parse_config(text, "wide")
    workload = sources.prepare(config, Log("wide", print)).load("cpu")
    targets = {path: each for path, each in find_targets(workload.model, None).items() if "_2." not in path}
    groups = capture(targets, workload.examples(seed=1)).groups.values()

    for shipped, expected in MATCHES[family].items():
        rules = {path.replace("8:", "*"): each for path, each in read_config(shipped).quantize.items()}
        with quantized(workload.model, config.model_copy(update={"quantize": rules}), restore=True):
            assert by_pass(list(map(matches, groups))) == expected, shipped

    # Qwen and Fibo have graphs with a padding mask. Wan's block, and Fibo's injection block, attend twice.
    fast = by_pass([matches(group, attention=(0,)) for group in groups])
    assert fast["quantized_attention"] == [1] * len(groups)


def test_the_counts_are_in_the_manifest_and_the_log(built):
    store, package = built("tiny-flux")
    assert by_pass([graph.matches for graph in package.graphs]) == {
        "rotary_flip": [2, 2],
        "remove_dropout": [3, 0],
    }
    assert package.passes == {name: each.version for name, each in switched_on({}).items()}
    assert "rotary_flip 2, " in (store / package.folder / "build.log").read_text()


@pytest.mark.skipif(toys.DEVICE != "cpu", reason="The pass is for a CPU")
def test_winograd_compiles_and_passes_the_gate(tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(64, 64, 3, padding=1)).eval()
    examples = [lambda batch=batch: model(torch.randn(batch, 64, 32, 32)) for batch in (2, 3)]
    result = aotpress.publish(model, examples, name="convolution", to=tmp_path, targets=["0"])
    assert [graph.matches["winograd_convolution"] for graph in result.manifest.graphs] == [1]


@pytest.mark.models
@pytest.mark.parametrize("family", ["tiny-qwen", "tiny-wan"], ids=["complex rotary", "int8"])
def test_with_every_pass_switched_off_a_config_builds_and_matches_eager(tmp_path, family):
    (file := tmp_path / "plain.toml").write_text(
        f"extends = '{family}'\npasses = false\nlora = false\nauxiliary = []"
    )
    (result,) = workflow.run([read_config(file)], open_store(tmp_path / "store"), print)
    assert (result.status, result.error, result.manifest.passes) == ("published", None, {})
    assert not any(graph.matches for graph in result.manifest.graphs)

    trip = printed_json(python(SUPPORT / "round_trip.py", file, tmp_path / "store", "{}"))
    assert trip["compiled_calls"] > trip["eager_calls"] == 0
    assert trip["maxdiff"] <= 1 < trip["contrast"]


@pytest.mark.parametrize(
    ("text", "off"),
    [
        ("passes = true", set()),
        ("passes.rotary_flip = false", {"rotary_flip"}),
        ("passes = { '*' = false, fp8_matmul = true }", switched_on({}).keys() - {"fp8_matmul"}),
    ],
)
def test_switches(text, off):
    config, plain = (parse_config(f"extends = 'tiny-flux'\n{each}", "mine") for each in (text, ""))
    assert switched_on({}).keys() - switched_on(config.passes).keys() == off
    assert (config.build_key() != plain.build_key()) == bool(off)


def test_a_misspelt_pass_is_named_before_anything_is_built(tmp_path):
    model = toys.stack()
    with pytest.raises(
        aotpress.ConfigError, match=r"no pass named `rotary_flips`\. Did you mean `rotary_flip`"
    ):
        aotpress.publish(model, toys.examples(model), name="toy", to=tmp_path, passes={"rotary_flips": False})
    assert list(tmp_path.iterdir()) == []
