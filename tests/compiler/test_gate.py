import functools
import inspect
import re
from unittest import mock

import pytest
import torch
from torch import nn

import aotpress
import toys
from aotpress.compiler.capture.calls import capture
from aotpress.compiler.capture.targets import find_targets
from aotpress.compiler.verify.gate import Verifier
from aotpress.compiler.verify.lora import weak_lora_check
from aotpress.compiler.verify.probes import Probe
from aotpress.config import Gate
from aotpress.core import accuracy
from aotpress.core.accuracy import compare
from aotpress.core.calls.call import Call
from aotpress.events import Log
from aotpress.serving.guard.guard import Guard
from subjects.flaws import miscompile


class Residual(nn.Module):
    def forward(self, x):
        return x + torch.sin(x)


def test_a_graph_that_computes_something_else_is_refused_and_nothing_is_published(tmp_path, monkeypatch):
    """It is off by a thousandth of the update, behind a large residual stream."""
    miscompile(monkeypatch, lambda result: [result + 0.001])
    with pytest.raises(aotpress.GateError, match="does not match eager"):
        aotpress.publish(
            model := Residual(), [lambda: model(100 * toys.inputs()[0])], name="wrong", to=tmp_path
        )
    assert list(tmp_path.iterdir()) == []
    assert "forward" not in vars(model)


def test_altered_weights_stay_parameters_and_so_cost_no_second_trace():
    model, x = toys.stack().blocks[0].norm, toys.inputs()[0]
    (record,) = capture({"": model}, [lambda: model(x)]).records
    before = model.weight
    with Probe("altered", record, alter_weights=True).weights():
        assert (type(model.weight), model.weight.requires_grad) == (nn.Parameter, before.requires_grad)
        assert not model.weight.equal(before)


def test_the_manifest_shows_another_block_and_both_ends_of_the_range(toy_package):
    (graph,) = toy_package[1].graphs
    probes = {check.probe for check in graph.checks}
    assert graph.signature.axes == {"x_dim1": (4, 32)}
    assert {"blocks.2 x_dim1=4 resized", "blocks.2 x_dim1=32 resized", "blocks.0 x_dim1=4 altered"} <= probes
    assert all(check.error <= check.bound < 2e-4 for check in graph.checks)


class Subtle(nn.Module):
    """Compiled once without a flaw. With one, eager and the graph differ in a way that is easy to miss."""

    def __init__(self):
        super().__init__()
        self.modulation = nn.Parameter(torch.zeros(toys.WIDTH))
        self.weight = nn.Parameter(torch.randn(toys.WIDTH))

    def forward(self, x, y, flaw=None):
        branch, update = torch.cos(y), torch.sin(x * self.weight)
        parts = {"branch": branch, "update": update, "side": update * 1e-6}
        parts |= (flaw and flaw(self, x, y, parts)) or {}
        return x + parts["update"] + self.modulation * parts["branch"], parts["side"]


@pytest.fixture(scope="module", params=[torch.float32, torch.bfloat16], ids=str)
def verify(request, tmp_path_factory):
    torch.manual_seed(0)
    model = nn.ModuleList([Subtle(), Subtle()]).to(toys.DEVICE, request.param)
    x = 3 * toys.inputs(dtype=request.param)[0]
    axes = {"tokens": {"dims": ["x[1]", "y[1]"], "range": [2, 64]}}
    store, examples = tmp_path_factory.mktemp("subtle"), [lambda: [block(x, x) for block in model]]
    built = aotpress.publish(model, examples, name="subtle", to=store, targets=["*"], axes=axes).manifest

    def verify(flaw=None, **bounds):
        """Eager alone gets the flaw. If a trace saw it, the guard would refuse before the gate could."""

        def flawed(module):
            return lambda x, y, **_: Subtle.forward(module, x, y, flaw)

        seen = capture(find_targets(model, ["*"]), examples)
        for group in seen.groups.values():
            for record in (*group.first.values(), *group.last.values()):
                record.outputs.clear()
        verifier = Verifier(built, store / built.folder, seen, seen, Gate(**bounds), {}, Log("subtle", print))
        with mock.patch.object(accuracy, "original_forward", flawed):
            return verifier.verify(built.graphs[0])

    verify.model, verify.weight, verify.x = model, model[0].weight.clone(), x
    return verify


FLAWS = {
    "at the top of the range": lambda v, m, x, y, p: (
        {"update": p["update"] * 2} if x.shape[1] == 64 else None
    ),
    "at the bottom of the range": lambda v, m, x, y, p: (
        {"update": p["update"] * 2} if x.shape[1] == 2 else None
    ),
    "behind a weight of zeros": lambda v, m, x, y, p: {"branch": -p["branch"]},
    "in a tiny second output": lambda v, m, x, y, p: {"side": p["side"] * 1.1},
    "on another block": lambda v, m, x, y, p: {"update": -p["update"]} if m is v.model[1] else None,
    "with two inputs wired to one": lambda v, m, x, y, p: {"update": torch.sin(y * m.weight)},
    "with a weight baked in": lambda v, m, x, y, p: (
        {"update": torch.sin(x * v.weight)} if m is v.model[0] else None
    ),
    "in one element": lambda v, m, x, y, p: {"update": p["update"] + 3 * (x == x.max())},
    "in its strides": lambda v, m, x, y, p: {"side": p["side"].mT.contiguous().mT},
    "in the memory that it shares": lambda v, m, x, y, p: {"side": y.copy_(p["side"])},
    "by a NaN": lambda v, m, x, y, p: {"side": p["side"] / 0 * 0},
    "in its dtype": lambda v, m, x, y, p: {"side": p["side"].double()},
}


@pytest.mark.parametrize("name", FLAWS)
def test_a_graph_that_is_subtly_wrong_is_refused(verify, name):
    with pytest.raises(
        aotpress.GateError,
        match=r"does not match eager|eager returns NaN|the graph returns|strides|shares its memory",
    ):
        verify(functools.partial(FLAWS[name], verify))


def test_a_right_graph_passes_and_half_precision_is_judged_against_float32(verify):
    references = {check.reference for check in verify().checks}
    assert references == {"eager" if verify.x.dtype is torch.float32 else "float32"}


def test_a_config_can_tighten_the_bound_and_never_loosen_it(verify):
    usual = verify().checks
    assert verify(error=10.0).checks == usual
    assert {check.maxdiff_bound for check in verify(maxdiff={"0": 1.0}).checks} == {1.0, None}
    for bounds in ({"error": 1e-12}, {"maxdiff": 1e-12}):
        with pytest.raises(aotpress.GateError):
            verify(lambda m, x, y, p: {"update": p["update"] * (1 + 1e-6)}, **bounds)


def test_a_graph_that_did_not_run_is_not_verified(verify, monkeypatch):
    monkeypatch.setattr(Guard, "__call__", lambda self, *args, **kwargs: self.__wrapped__(*args, **kwargs))
    with pytest.raises(aotpress.GateError, match="did not run"):
        verify()


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(256, 256)

    def forward(self, x):
        return x + self.linear(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("kept", "passes"), [(1, True), (0.5, False), (0, False)])
def test_a_weak_lora_is_judged_by_its_own_effect(dtype, kept, passes):
    def compiled(record):
        with torch.no_grad():
            layer, x = record.module.linear, *record.call.inputs()
            return x + torch.lerp(layer.base_layer(x), layer(x), kept)

    torch.manual_seed(0)
    model, x = Projection().to(dtype), torch.randn(1, 256, 256, dtype=dtype)
    (record,) = capture({"": model}, [lambda: model(x)]).records
    assert weak_lora_check(Probe("probe", record), compiled).passed == passes


class Centred(nn.Module):
    def forward(self, x):
        return x.sin() - x.mean(0)


class AttendsToTheFirst(nn.Module):
    """As StyleAligned does. Its norm would cancel a factor between the samples."""

    def forward(self, x):
        y = nn.functional.layer_norm(x, [toys.WIDTH])
        keys = torch.cat([y, y[:1].expand_as(y)], dim=1)
        return x + nn.functional.scaled_dot_product_attention(y, keys, keys)


@pytest.mark.parametrize("cls", [Centred, AttendsToTheFirst])
def test_code_that_mixes_the_samples_of_a_batch_is_not_served_one_by_one(tmp_path, cls):
    model, axes = cls(), {"batch": {"dims": ["x[0]"], "range": [1, 4], "per_sample": True}}
    with pytest.raises(aotpress.GateError, match=r"batch=[2-4]"):
        aotpress.publish(model, [lambda: model(toys.inputs()[0])], name="mixed", to=tmp_path, axes=axes)


SAMPLER = {"step": 0}


class ReadsTheStep(nn.Module):
    def forward(self, x):
        return x + x.sin() * (1.0 if SAMPLER["step"] < 2 else 0.1)


def test_a_graph_that_is_wrong_on_its_own_example_is_refused(tmp_path):
    def sample():
        for SAMPLER["step"] in range(4):
            model(toys.inputs()[0])

    model = ReadsTheStep()
    with pytest.raises(aotpress.GateError, match="returned something else when the example made this call"):
        aotpress.publish(model, [sample], name="step", to=tmp_path)


class Cancelling(nn.Module):
    """In float32, the sum loses four digits of `x`."""

    def forward(self, x):
        return 3 * ((x + torch.tensor(20_000.0)).float() - 20_000)


@pytest.mark.parametrize(
    ("compiled", "passes"), [(lambda x: 3 * x, True), (lambda x: 3.009 * x, False)], ids=["exact", "wrong"]
)
def test_where_float32_eager_is_itself_imprecise_float64_is_the_judge(compiled, passes):
    torch.manual_seed(0)
    model = Cancelling()
    call = Call.bind(inspect.signature(model.forward), (toys.inputs()[0],), {})
    (check,) = compare("probe", model, call, compiled)
    assert (check.reference, check.passed) == ("float64", passes)


def test_an_area_is_bounded_and_the_largest_sizes_within_it_are_probed(tmp_path):
    model = nn.Conv2d(2, 2, 3, padding=1).to(toys.DEVICE).eval()
    axes = {
        "height": {"dims": ["input[2]"], "range": [2, 32]},
        "width": {"dims": ["input[3]"], "range": [2, 32], "max_product": {"height": 400}},
    }

    @torch.no_grad()
    def run(height, width):
        return model(torch.randn(1, 2, height, width, device=toys.DEVICE))

    built = aotpress.publish(model, [lambda: run(8, 12)], name="area", to=tmp_path, axes=axes).manifest
    probed = {tuple(map(int, re.findall(r"=(\d+)", check.probe))) for check in built.graphs[0].checks}
    assert probed == {(8, 12), (2, 2), (2, 32), (32, 2), (12, 32), (32, 12)}
    report = aotpress.load(model, tmp_path)
    run(20, 20), run(21, 20)
    assert (report.compiled_calls, report.eager_calls) == (1, 1)
    assert "width * height <= 400" in str(report)
