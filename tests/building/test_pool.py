"""Graphs that are compiled side by side, and the memory that a build leaves on the device."""

import gc
import inspect
import logging
import os
import re
import signal
import weakref
from concurrent.futures import Future
from types import SimpleNamespace

import psutil
import pytest
import torch
from diffusers.models.transformers.transformer_flux import FluxPosEmbed
from torch import nn
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.runtime.benchmarking import InductorBenchmarker, benchmarker
from torch._inductor.runtime.cache_dir_utils import triton_cache_dir
from transformers import CLIPVisionConfig, CLIPVisionModel

import aotpress
import toys
from aotpress import machine
from aotpress.building import workflow
from aotpress.compiler import placeholders
from aotpress.compiler.capture.calls import capture
from aotpress.compiler.graphs.generator import Generator
from aotpress.compiler.graphs.pool import CompilePool
from aotpress.compiler.graphs.pool_size import PoolSize
from aotpress.compiler.inductor.autotuning import GpuLock, autotuning_under
from aotpress.compiler.inductor.generate import start_workers
from aotpress.config import read_config
from aotpress.core.modules.structure import Structure
from aotpress.environment import detect
from aotpress.precision.apply import quantize
from aotpress.store import open_store
from processes import eventually, printed_json, python


@pytest.fixture
def patient(monkeypatch):
    """The build leaves each task to the pool, although its own process would be ready for it sooner."""
    generate = Generator.generate

    def after_the_pool(generator, spec, name):
        generator.pool.start(1)
        eventually(lambda: generator.has_started(spec))
        return generate(generator, spec, name)

    monkeypatch.setenv("AOTPRESS_PROCESSES", "1")
    monkeypatch.setattr(Generator, "generate", after_the_pool)


def pool_processes():
    return [each for each in psutil.Process().children() if "graphs.pool" in " ".join(each.cmdline())]


def test_the_pool_compiles_what_the_gate_passes_and_is_gone_afterwards(patient, tmp_path, monkeypatch):
    def submit(pool, task, submit=CompilePool.submit):
        events.append("submitted")
        return submit(pool, task)

    def embed(module, *args, forward=FluxPosEmbed.forward):
        events.append("predicted")
        return forward(module, *args)

    monkeypatch.setattr(CompilePool, "submit", submit)
    monkeypatch.setattr(FluxPosEmbed, "forward", embed)
    (file := tmp_path / "mine.toml").write_text(
        "extends = 'tiny-flux'\n"
        "targets = ['transformer.single_transformer_blocks.*.norm', 'transformer.context_embedder']\n"
        "axes = {}\nlora = false\nquantize = { 'transformer.single_transformer_blocks' = 'int8' }"
    )
    events = []
    (result,) = workflow.run([read_config(file)], open_store(tmp_path / "store"), events.append)
    assert (result.status, result.error) == ("published", None)
    log = "\n".join(map(str, events))
    assert sorted(re.findall(r"(\w+), beside other graphs", log)) == ["AdaLayerNormZeroSingle", "Linear"]
    assert sorted(len(each.modules) for each in result.manifest.graphs) == [1, 2]
    assert [each.count("submitted") for each in log.split("sample with eager ...")] == [2, 0]
    assert log.partition("sample with eager")[0].count("predicted") == len(read_config(file).examples)
    assert all(check.passed for graph in result.manifest.graphs for check in graph.checks)
    assert not pool_processes()


def test_code_that_the_program_has_changed_is_compiled_where_the_change_is(
    patient, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(toys, "pooled", lambda context: context.amax(1, keepdim=True))
    with caplog.at_level(logging.INFO, "aotpress"):
        aotpress.publish(model := toys.stack(), toys.examples(model), name="toy", to=tmp_path, lora=True)
    assert "compiled again, by the build's own process: the program has changed its code" in caplog.text
    expected = model(*(arguments := toys.inputs(9)))
    report = aotpress.load(model, tmp_path, strict=True)
    torch.testing.assert_close(model(*arguments), expected)
    assert report.compiled_calls == 3


def test_a_graph_is_checked_and_kept_while_an_earlier_one_still_compiles(tmp_path, monkeypatch):
    def submit(pool, task):
        (future := Future()).set_running_or_notify_cancel()
        tasks.append(lambda: future.set_result(placeholders.loads(task)(GpuLock(tmp_path / "lock"))))
        return future

    def finish_the_last(event):
        if tasks and event.kind == "start" and event.text.startswith(("wait for the next", "compile Ada")):
            tasks.pop()()
        events.append(str(event))

    tasks, events = [], []
    monkeypatch.setenv("AOTPRESS_PROCESSES", "1")
    monkeypatch.setattr(CompilePool, "submit", submit)
    (file := tmp_path / "mine.toml").write_text(
        "extends = 'tiny-flux'\naxes = {}\nlora = false\n"
        "targets = ['transformer.single_transformer_blocks.*.norm', 'transformer.proj_out']"
    )
    (result,) = workflow.run([read_config(file)], open_store(tmp_path / "store"), finish_the_last)
    assert (result.status, result.error) == ("published", None)
    assert re.findall(r"(\w+), beside other", "\n".join(events)) == ["Linear", "AdaLayerNormZeroSingle"]
    assert [each.name for each in result.manifest.graphs] == ["AdaLayerNormZeroSingle", "Linear"]


def test_a_builds_only_graph_is_compiled_by_its_own_process_before_the_samples(tmp_path, monkeypatch):
    monkeypatch.setenv("AOTPRESS_PROCESSES", "1")
    monkeypatch.setattr(CompilePool, "submit", lambda _, task: events.append("submitted"))
    (file := tmp_path / "mine.toml").write_text(
        "extends = 'tiny-flux'\naxes = {}\ntargets = ['transformer.proj_out']"
    )
    events = []
    (result,) = workflow.run([read_config(file)], open_store(tmp_path / "store"), events.append, force=True)
    assert (result.status, result.error) == ("published", None)
    stages = re.findall(r"submitted|compile Linear:|sample with eager:", "\n".join(map(str, events)))
    assert stages == ["compile Linear:", "sample with eager:"]


def test_another_process_has_the_same_digest_for_a_model_of_transformers(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = CLIPVisionModel(CLIPVisionConfig(**sizes))
    (file := tmp_path / "model").write_bytes(placeholders.dumps(model))
    script = (
        "import json, pathlib, sys\n"
        "from aotpress.compiler.placeholders import loads\n"
        "from aotpress.core.modules.structure import Structure\n"
        "print(json.dumps(Structure(loads(pathlib.Path(sys.argv[1]).read_bytes())).code))"
    )
    assert printed_json(python("-c", script, file)) == Structure(model).code


def test_launchers_are_built_into_the_cache_that_inductor_reads(monkeypatch):
    monkeypatch.setattr(
        os, "environ", {name: each for name, each in os.environ.items() if "TRITON" not in name}
    )
    monkeypatch.setattr(AsyncCompile, "use_process_pool", lambda _: True)
    inductors = triton_cache_dir(0)
    start_workers(SimpleNamespace(cuda="13.0"))
    assert os.environ["TRITON_CACHE_DIR"] == inductors


@pytest.mark.parametrize(
    "options", [{}, {"max_autotune": True}, {"coordinate_descent_tuning": True}], ids=str
)
def test_kernels_are_timed_briefly_unless_small_differences_count(tmp_path, monkeypatch, options):
    signature = inspect.signature(InductorBenchmarker().benchmark_gpu)
    monkeypatch.setattr(benchmarker, "benchmark_gpu", signature.bind)
    with autotuning_under(GpuLock(tmp_path / "lock")), torch._inductor.config.patch(options):
        (asked := benchmarker.benchmark_gpu(print, rep=40)).apply_defaults()
    assert asked.arguments["benchmark_iters"] == (100 if options else 25)
    assert asked.arguments["kwargs"] == {"rep": 40}


def test_a_process_that_is_killed_fails_its_task_alone(tmp_path):
    pool = CompilePool(1, 1, tmp_path / "lock", dict)
    try:
        pool.start(1)
        assert pool.submit(placeholders.dumps(bool)).result(60) is True
        os.kill(pool_processes()[0].pid, signal.SIGKILL)
        with pytest.raises(aotpress.BuildError, match="its process has ended"):
            pool.submit(placeholders.dumps(bool)).result(60)
        assert pool.submit(placeholders.dumps(bool)).cancel()
    finally:
        pool.close()


@pytest.mark.parametrize(
    ("files", "processes"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000", "memory.max": "max"}, 8),
        ({"cpu.max": "600000 100000"}, 3),
        ({"cpu.max": "200000 100000"}, 0),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "800000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"memory.max": "14900000000"}, 2),
        ({"memory/memory.limit_in_bytes": "8000000000"}, 0),
    ],
)
def test_the_pool_fits_the_container_and_not_its_host(tmp_path, monkeypatch, files, processes):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.delenv("AOTPRESS_PROCESSES")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(192))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2e12))
    assert PoolSize.here(detect("cpu")).processes == processes


def test_a_wrong_count_of_processes_is_refused(monkeypatch):
    monkeypatch.setenv("AOTPRESS_PROCESSES", "many")
    with pytest.raises(aotpress.SetupError, match="Write a number"):
        PoolSize.here(detect("cpu"))


def test_a_module_is_sent_with_its_layouts_and_ties_and_without_its_values():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(3))).bfloat16()
    model[1].weight = nn.Parameter(model[1].weight.mT)
    model[1].bias = model[0].bias
    quantize(dict(model.named_modules()), {"2": "fp8"})
    copy = placeholders.loads(data := placeholders.dumps(model))
    assert len(data) < 10_000
    assert copy[1].weight.stride() == (1, 512)
    assert copy[1].bias is copy[0].bias
    assert copy[2].weight.qdata.dtype is torch.float8_e4m3fn
    assert copy[0].weight.isnan().all()


def test_captured_calls_share_one_buffer_and_come_back_with_their_values():
    model, sizes = nn.Tanh(), (40, 30, 20)
    given = [torch.randn(each, 8, device=toys.DEVICE).mT for each in sizes]
    records = capture({"": model}, [lambda: list(map(model, given))]).records
    assert len({each.data_ptr() for record in records for each in record.call.inputs()}) == 1
    assert all(each.is_cpu for record in records for each in record.values.values())
    for record, x in zip(records, given, strict=True):
        torch.testing.assert_close(record.restored().call.inputs(), [x], check_stride=True)
        torch.testing.assert_close(record.restored().outputs["output"], x.tanh())


def test_a_calls_tensors_are_freed_without_a_garbage_collection():
    model = toys.stack()
    record = capture({"": model}, toys.examples(model)).records[0]
    gc.disable()
    try:
        call = record.restored().call.mapped(torch.clone)
        alive = weakref.ref(call.inputs()[0])
        call.run(lambda *_, **__: None)
        del call
        assert alive() is None
    finally:
        gc.enable()
