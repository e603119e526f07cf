"""A patched module equals its eager twin, whatever is done to it. On a GPU these run in bfloat16."""

import contextvars
import copy
import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from diffusers.hooks import HookRegistry
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import aotpress
import toys
from aotpress.core.modules.structure import Structure
from subjects import changes

DTYPE = torch.bfloat16 if toys.DEVICE == "cuda" else torch.float32


def inputs(tokens=8):
    return toys.inputs(tokens, dtype=DTYPE)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Built with tied weights and with one tensor as two inputs. The graph must count on neither."""
    folder, model = tmp_path_factory.mktemp("guard"), toys.stack(dtype=DTYPE)
    model.blocks[0].down.weight = model.blocks[0].up.weight
    both = inputs(4)[0]
    aotpress.publish(model, [lambda: model(both, both), lambda: model(*inputs(32))], name="toy", to=folder)
    return folder


class Twins:
    def __init__(self, store, before=None, strict=False):
        self.eager, self.patched = (toys.stack(seed=1, dtype=DTYPE) for _ in range(2))
        if before:
            self.change(before)
        self.report = aotpress.load(self.patched, store, strict=strict)

    def change(self, change, index=1):
        for model in (self.eager, self.patched):
            torch.manual_seed(0)
            change(model.blocks[index])

    def agree(self, call=changes.CALL["as built"][0], index=1, tokens=8):
        """Fails unless both give the same result or the same error. Returns whether it ran compiled."""
        arguments, calls = inputs(tokens), self.report.compiled_calls
        try:
            expected = call(self.eager.blocks[index], *arguments)
        except (RuntimeError, TypeError) as error:
            with pytest.raises(type(error)):
                call(self.patched.blocks[index], *arguments)
        else:
            assert_same(call(self.patched.blocks[index], *arguments), expected)
        return self.report.compiled_calls > calls


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual - expected).double().norm() <= (
        1e-5 if DTYPE is torch.float32 else 2e-2
    ) * expected.double().norm()


@pytest.mark.parametrize("name", changes.CALL)
def test_a_call(store, name):
    call, stays_compiled = changes.CALL[name]
    twins = Twins(store)
    assert twins.agree()
    assert twins.agree(call) == stays_compiled
    assert len(twins.report.reasons) == twins.report.eager_calls == (not stays_compiled)
    if not stays_compiled:
        with pytest.raises(aotpress.GuardError):
            call(Twins(store, strict=True).patched.blocks[0], *inputs())


@pytest.mark.parametrize("when", ["before loading", "after loading"])
@pytest.mark.parametrize("name", changes.MODEL)
def test_a_change_to_one_block(store, name, when):
    change, stays_compiled = changes.MODEL[name]
    twins = Twins(store, change if when == "before loading" else None)
    if when == "after loading":
        assert twins.agree()
        twins.change(change)
    assert twins.agree() == stays_compiled
    assert twins.agree(index=0)
    assert bool(twins.report.reasons) != stays_compiled or (name, when) == ("another class", "before loading")


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([*changes.MODEL, *changes.CALL, "load", "unload"]),
            st.integers(0, 1),
            st.integers(2, 36),
        ),
        max_size=12,
    )
)
def test_no_sequence_of_changes_and_calls_tells_the_twins_apart(store, steps):
    twins, is_loaded, changed = Twins(store), True, set()
    for name, index, tokens in steps:
        if name in changes.MODEL:
            changed.add(index)
            for model in (twins.eager, twins.patched):
                torch.manual_seed(0)
                with suppress(Exception):  # some changes rule others out, for both twins alike
                    changes.MODEL[name][0](model.blocks[index])
        elif name == "load":
            twins.report, is_loaded = aotpress.load(twins.patched, store), True
        elif name == "unload":
            aotpress.unload(twins.patched)
            is_loaded = False
        twins.agree(changes.CALL.get(name, changes.CALL["as built"])[0], index, tokens)
        # Whatever came before, a block that nobody has changed serves the usual call compiled.
        for untouched in {0, 1, 2} - changed:
            assert twins.agree(index=untouched, tokens=tokens) == (is_loaded and 4 <= tokens <= 32)


def test_a_reason_names_the_argument_or_the_attribute(store):
    twins = Twins(store)
    twins.agree(changes.CALL["a bool"][0])
    twins.change(changes.MODEL["another eps"][0])
    twins.agree()
    assert "argument `scale` is False, built for 1.0" in twins.report.reasons[0]
    assert "attribute `self.norm.eps` is 0.5, built for 1e-05" in twins.report.reasons[1]


def test_another_dtype_and_back(store):
    twins = Twins(store)
    twins.change(lambda block: block.double())
    assert not twins.agree(lambda block, x, c: block(x.double(), c.double()))
    twins.change(lambda block: block.to(DTYPE))
    twins.change(lambda block: setattr(block, "gain", block.gain.to(DTYPE)))
    assert twins.agree()


@pytest.mark.parametrize("device", ["meta", pytest.param("cpu", marks=pytest.mark.cuda)])
def test_an_input_or_a_weight_on_another_device(store, device):
    twins = Twins(store)
    assert not twins.agree(lambda block, x, c: block(x, c.to(device)).cpu())
    twins.change(lambda block: setattr(block, "gain", block.gain.to(device)))
    assert not twins.agree(lambda block, x, c: block(x, c).cpu())


def test_threads_with_copied_contexts(store):
    twins = Twins(store)
    twins.patched(*inputs())
    calls = [inputs(4 + index % 20) for index in range(400)]
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(contextvars.copy_context().run, twins.patched, *call) for call in calls]
    for call, future in zip(calls, futures, strict=True):
        assert_same(future.result(), twins.eager(*call))
    assert (twins.report.compiled_calls, twins.report.eager_calls) == (1203, 0)


@pytest.mark.cuda
def test_a_side_stream(store):
    twins, call = Twins(store), inputs()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        result = twins.patched(call[0] * 2, call[1])
    torch.cuda.synchronize()
    assert_same(result, twins.eager(call[0] * 2, call[1]))


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, saved_and_loaded])
def test_a_copy_runs_its_own_weights(store, duplicate):
    def call(block, x, context):
        other = duplicate(block)
        other.gain = block.gain * 3
        return other(x, context)

    twins = Twins(store)
    twins.agree(call)
    assert twins.agree()


def test_a_diffusers_hook_around_a_block_keeps_it_compiled(store):
    twins = Twins(store)
    twins.change(
        lambda block: HookRegistry.check_if_exists_or_initialize(block).register_hook(changes.Doubling(), "x")
    )
    assert twins.agree()


def test_functional_call_and_torch_compile(store):
    twins = Twins(store)
    other = {"up.weight": toys.stack(seed=9, dtype=DTYPE).blocks[0].up.weight}
    assert twins.agree(lambda block, *call: torch.func.functional_call(block, other, call))
    twins.agree(lambda block, *call: torch.compile(block, backend="eager")(*call))
    assert twins.agree()


def test_torch_compile_of_the_whole_graph(store):
    twins, call = Twins(store), inputs()
    compiled = torch.compile(twins.patched, backend="eager", fullgraph=True)
    assert_same(compiled(*call), twins.eager(*call))


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda block: HookRegistry.check_if_exists_or_initialize(block).register_hook(
            changes.Doubling(), "x"
        ),
        lambda block: add_hook_to_module(block, ModelHook()),
    ],
    ids=["diffusers", "accelerate"],
)
def test_inside_a_hook_a_block_can_be_copied_and_unloaded(store, add_hook):
    def call(block, x, context):
        other = copy.deepcopy(block)
        other.gain = block.gain * 3
        return other(x, context)

    twins = Twins(store)
    twins.change(add_hook)
    assert twins.agree()
    twins.agree(call)
    aotpress.unload(twins.patched)
    assert not twins.agree()
    assert (twins.report.patched, twins.report.eager_calls) == ([], 0)


class NoGelu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return args[0] if func is nn.functional.gelu else func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "listener",
    [
        NoGelu,
        lambda: FlopCounterMode(display=False),
        lambda: nn.modules.module.register_module_forward_hook(lambda _, __, output: output * 2),
    ],
)
def test_whoever_listens_in_on_eager_gets_eager(store, listener):
    twins = Twins(store)
    with listener():
        assert not twins.agree()
    assert twins.agree()


@pytest.mark.cuda
def test_a_row_of_zeros_stays_finite_in_fp8(tmp_path):
    def made():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.GELU("tanh"), nn.Linear(64, 64)).to(
            "cuda", DTYPE
        )
        model[0].weight.data[3] = 0
        return model.eval().requires_grad_(False)

    model, x = made(), torch.randn(32, 64, device="cuda", dtype=DTYPE)
    aotpress.publish(model, [lambda: model(x)], name="fp8", to=tmp_path, quantize="fp8")
    x[5] = 0
    expected = model(x)
    report = aotpress.load(model, tmp_path)
    for result in (model(x), model(x[:16])):  # compiled, and then eager
        assert (result - expected[: len(result)]).norm() < 0.1 * expected.norm()
    assert (report.compiled_calls, report.eager_calls) == (1, 1)


def test_what_torch_compile_leaves_on_torchaos_weights_is_no_change():
    block = toys.stack(dtype=torch.bfloat16).blocks[0]
    quantize_(block, Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    before = Structure(block).entries
    torch.compile(block, backend="eager")(*toys.inputs(dtype=torch.bfloat16))
    assert "_dynamo_static_input_type" in vars(block.up.weight)
    assert Structure(block).entries == before
