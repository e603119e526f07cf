import json
from types import SimpleNamespace

import pytest
import torch

import aotpress
from aotpress import sources
from aotpress.bench import run
from aotpress.bench.contenders import config_for
from aotpress.building import package
from aotpress.config import read_config
from aotpress.core import timing
from aotpress.events import Log
from aotpress.format.manifest import Manifest
from aotpress.sources import arguments
from processes import SMALL_WAN, cli, printed_json

ONE_SMALL_TARGET = "extends = 'tiny-flux'\ntargets = ['transformer.norm_out']\naxes = {}\nlora = false"


def test_the_benchmark_runs_the_real_peers(tmp_path):
    (tmp_path / "mine.toml").write_text(ONE_SMALL_TARGET)
    rows = printed_json(
        cli("bench", tmp_path / "mine.toml", "--to", tmp_path, "--json", TORCHINDUCTOR_VEC_ISA_OK=0)
    )
    assert [row["contender"] for row in rows] == ["eager", "torch.compile", "spaces", "aotpress"]
    for row in rows[1:]:
        assert 0 < row["relative_error"] < 1e-5  # not eager in disguise
        assert min(row["build_seconds"], row["limit_ms"]) > 0
    assert min(rows[-1]["guard_us"], rows[-1]["load_seconds"]) > 0
    assert [bool(row["first_step_seconds"]) for row in rows] == [True, False, False, True]


def test_a_space_is_timed_through_the_real_worker(built):
    options = (
        "--zerogpu",
        "--contenders",
        "aotpress",
        "--steps",
        2,
        "--lora",
        4,
        "--to",
        built(SMALL_WAN)[0],
    )
    eager, ours = printed_json(cli("bench", SMALL_WAN, *options, "--json"))
    for row in (eager, ours):
        assert row["cold_seconds"] > row["cold_function_seconds"] > 0
        assert row["lora_seconds"] > row["lora_switch_seconds"] > 0
        assert bool(row["peak_gb"]) == torch.cuda.is_available()
    assert ours["warm_speedup"] == eager["warm_seconds"] / ours["warm_seconds"]
    assert min(ours["checkpoint_seconds"], ours["lora_prepare_seconds"]) > 0
    assert eager["checkpoint_seconds"] is None


def test_a_contender_that_no_space_can_run_is_refused(call):
    assert (
        "does not time torch.compile"
        in call("bench", "tiny-flux", "--zerogpu", "--contenders", "torch.compile")[2]
    )


def test_with_a_lora_a_switch_and_the_fallback_are_timed_too(built, call, capsys):
    options = ("--lora", 8, "--contenders", "aotpress,fallback", "--to", built("tiny-flux")[0], "--json")
    capsys.readouterr()  # the build's log
    eager, ours, fallback = json.loads(call("bench", "tiny-flux", *options)[1])
    assert ours["build_seconds"] is None  # it took the published package
    assert eager["relative_error"] == 0 < ours["relative_error"] < 1e-5
    assert (fallback["error"], fallback["relative_error"]) == (None, 0)
    assert [row["switch_ms"] is None for row in (eager, ours, fallback)] == [False, False, True]


def test_a_whole_request_by_part_with_the_vae_compiled(built, call, capsys):
    options = ("--request", "--steps", 2, "--contenders", "aotpress", "--to", built(SMALL_WAN)[0], "--json")
    capsys.readouterr()  # the build's log
    eager, ours = json.loads(call("bench", SMALL_WAN, *options)[1])
    for row in (eager, ours):
        assert {"text_encoder", "vae.encode", "transformer", "vae.decode"} <= row["request_parts"].keys()
        assert 0 < sum(row["request_parts"].values()) < row["request_seconds"]
    assert ours["request_speedup"] == eager["request_seconds"] / ours["request_seconds"]


def test_a_request_compiles_the_vae_that_only_the_twin_names(tmp_path, call, monkeypatch):
    monkeypatch.setattr(package, "speedup", lambda graphs: 2.0)  # or it is left out where it is slower
    (tmp_path / "mine.toml").write_text(ONE_SMALL_TARGET)
    (tmp_path / "mine-fast.toml").write_text("extends = 'mine.toml'\nauxiliary = ['vae.decoder.conv_out']")
    options = ("--request", "--steps", 1, "--contenders", "aotpress-fast", "--keep", tmp_path / "kept")
    assert call("bench", tmp_path / "mine.toml", *options, "--to", tmp_path)[0] == 0
    (manifest,) = map(Manifest.read, tmp_path.rglob("manifest.json"))
    assert [each.modules for each in manifest.graphs] == [
        ("transformer.norm_out",),
        ("vae.decoder.conv_out",),
    ]


def test_a_request_that_falls_back_is_not_timed(built):
    model = aotpress.from_config("tiny-wan")
    aotpress.load(model, built(SMALL_WAN)[0])
    setup, too_large = SimpleNamespace(workload=SimpleNamespace(model=model)), torch.zeros(9, 3, 1, 16, 16)
    with torch.no_grad(), pytest.raises(aotpress.BuildError, match="WanEncoder3d cannot run compiled"):
        run.CONTENDERS["aotpress"].warm_up(setup, lambda: model.vae.encode(too_large))


def test_torch_compile_has_all_its_graphs_before_a_request_is_timed():
    """More of them than its usual limit of 8, and one that only the second request needs."""
    state, shapes = {"is_first": True}, []

    @torch.compile(backend=lambda graph, inputs: shapes.append(inputs[0].shape) or graph, dynamic=False)
    def layer(x):
        return x + 1

    def request():
        for width in range(2, 12 if state.pop("is_first", False) else 13):
            layer(torch.ones(width))

    run.CONTENDERS["torch.compile"].warm_up(None, request)
    assert shapes == [(width,) for width in range(2, 13)]


def test_a_requests_input_picture_is_made_before_the_clock_starts(monkeypatch):
    config = read_config("tiny-wan")
    request = sources.prepare(config, Log("tiny-wan", print)).load("cpu").request(1)
    monkeypatch.delattr(arguments, "drawing")
    assert request().frames.any()


@pytest.mark.parametrize("base", ["flux-dev", "flux-dev-fp8", "flux-kontext", "tiny-flux"])
def test_the_precision_of_each_contender(base):
    precisions = {
        name: ((config := config_for(name, read_config(base))).quantize.get("targets"), config.attention)
        for name in ("eager", "aotpress-fp8", "aotpress-fast")
    }
    assert list(precisions.values()) == [(None, "full"), ("fp8", "full"), ("fp8", "8bit")]


def test_each_contender_is_timed_with_its_own_forward_in_place(built, monkeypatch):
    """The clock here says 12 ms for a run with compiled calls, and 30 ms for one without."""
    reports, load = [], run.CONTENDERS["aotpress"].attach

    def attach(setup):
        load(setup)
        reports.append(next(iter(setup.targets.values())).forward.report)

    def seconds(function, repeats=1):
        before = reports[0].compiled_calls
        function()
        return 0.012 if reports[0].compiled_calls > before else 0.030

    monkeypatch.setattr(run.CONTENDERS["aotpress"], "attach", attach)
    monkeypatch.setattr(timing, "seconds", seconds)
    monkeypatch.setattr(run, "in_a_fresh_process", lambda *_: (None, None))
    results = run.bench(
        read_config("tiny-flux"), ["aotpress"], built("tiny-flux")[0], None, Log("bench", print)
    )
    assert [(each.contender, each.ms, each.speedup) for each in results] == [
        ("eager", pytest.approx(30), 1),
        ("aotpress", pytest.approx(12), pytest.approx(2.5)),
    ]
