"""`aotpress doctor --gpu`. The page's button is in test_frame."""

import pytest
import torch
import torch.nn.functional as F

from aotpress.building.checks.doctor import check_store
from aotpress.events import Log
from aotpress.kernels import activations, lora, norm_rotary, quantize
from aotpress.selftest import checks
from aotpress.store import open_store
from fakes.hub import READER
from without_gpu.interpreter import interpret


def test_it_compiles_loads_commits_and_says_what_it_could_not_check(hub, call):
    code, report, err = call("doctor", "--gpu", "--to", "me/aoti")
    problems = [line for line in report.splitlines() if line.startswith("PROBLEM")]
    assert (code, len(problems)) == ((0, 0) if torch.cuda.is_available() else (1, 1)), report + err
    assert all("Run the self-test on a GPU" in line for line in problems)
    assert "ok       compile and load" in report
    assert report.endswith("me/aoti/_self_test/report.txt\n")
    assert hub.files("me/aoti").keys() == {".gitattributes", "_self_test/report.txt"}


def test_what_fails_beforehand_costs_no_gpu_call_and_no_commit(hub, call, monkeypatch):
    head = hub.commit("me/aoti", {})
    monkeypatch.setenv("CXX", f"/no/{READER}")
    monkeypatch.setenv("HF_TOKEN", READER)
    code, report, _ = call("doctor", "--gpu", "--to", "me/aoti")
    assert (code, hub.head("me/aoti")) == (1, head)
    for cause in ("no working C++ compiler named /no/[token]", "the Hub answered 403", "It was not made"):
        assert cause in report


@pytest.mark.parametrize("check", [checks._rms_norm_rotary, checks._add_lora, checks._fp8_quantization])
def test_the_checks_of_the_passes_kernels_hold_in_tritons_interpreter(monkeypatch, check):
    interpret(monkeypatch, activations, lora, norm_rotary, quantize)
    torch.manual_seed(0)
    assert check().startswith("error ")


@pytest.mark.cuda
def test_each_check_notices_a_wrong_result(monkeypatch):
    from aotpress.kernels.attention import forward as kernel
    from aotpress.serving.guard.guard import Guard

    def spoil(owner, name, change):
        right = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(right(*args, **kwargs)))

    spoil(norm_rotary, "rms_norm_rotary", lambda x: 1.02 * x)
    spoil(lora, "add_lora", lambda x: 1.02 * x)
    spoil(quantize, "quantize_fp8_per_token", lambda pair: (pair[0], 1.1 * pair[1]))
    spoil(kernel, "attention", lambda x: 1.02 * x)
    spoil(torch, "_scaled_mm", lambda x: 1.1 * x)
    spoil(F, "scaled_dot_product_attention", lambda x: 1.02 * x)
    spoil(Guard, "__call__", lambda x: 1.02 * x)
    findings = checks.run_checks(Log("self-test", print))
    assert [each.topic for each in findings if not each.cure] == ["worker", "GPU call"]
    assert all(" eager" in each.detail for each in findings if each.cure)


def test_on_a_space_a_read_token_and_a_folder_are_problems_in_its_terms(hub, monkeypatch, tmp_path):
    hub.commit("me/aoti", {})
    monkeypatch.setenv("SPACE_ID", "me/press")
    monkeypatch.setenv("HF_TOKEN", READER)
    cure = check_store(open_store("me/aoti")).cure
    assert "the token may only read. In the Space's settings, set the secret HF_TOKEN" in cure
    assert "AOTI_DATASET_REPO" in check_store(open_store(tmp_path)).cure
