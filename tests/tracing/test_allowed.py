"""A trace allows what it knows, and refuses the rest with the line. It changes nothing of the program's."""

import collections
import contextlib
import contextvars
import functools
import gc
import heapq
import inspect
import itertools
import logging
import math
import operator
import signal
import sys
import threading
import types
import warnings

import einops
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from einops.layers.torch import Reduce
from torch import nn
from torch.utils._pytree import tree_map

import aotpress
import toys
from aotpress.tracing import cache as traces
from aotpress.tracing.recorder.events import Recorder

VARIABLE = contextvars.ContextVar("variable", default=0)
COUNT = 0


class Owned:
    """What a program may own."""

    def __init__(self):
        self.items, self.table, self.members, self.number = [3, 1], {"a": 1}, {1}, 0
        self.array, self.missing, self.queue = np.zeros(2), collections.defaultdict(list), collections.deque()
        self.ordered, self.lock = collections.OrderedDict(a=1, b=2), threading.Lock()
        self.tensor, self.logger = torch.zeros(2, device=toys.DEVICE), logging.Logger("owned", logging.INFO)
        self.cached = functools.cache(lambda: 1)
        self.logger.addHandler(handler := logging.Handler())
        handler.emit = self.queue.append
        closed = 0

        def bump():
            nonlocal closed
            closed += 1

        self.bump, self.closed = bump, lambda: closed

    def state(self):
        rest = (self.closed(), self.cached.cache_info().currsize, VARIABLE.get(), COUNT, vars(Owned).keys())
        return repr((vars(self), vars(self.tensor), self.tensor.requires_grad, rest, torch.is_grad_enabled()))

    @functools.cached_property
    def lazy(self):
        return 1

    @contextlib.contextmanager
    def counting(self):
        try:
            yield
        finally:
            self.number += 1


def in_a_finally_block(owned):
    try:
        owned.items.append(0)
    finally:
        owned.number = 5


def in_spite_of_a_handler(owned):
    with contextlib.suppress(BaseException):
        owned.number = 5
    owned.items.clear()


def for_a_while(owned):
    owned.number, before = 5, owned.number
    owned.number = before


def on_exit(owned):
    with owned.counting():
        print(end="")


def in_a_generator_that_is_left(owned):
    (manager := owned.counting()).__enter__()
    return manager


def when_it_is_collected(owned):
    return Counted(owned)


class Counted:
    def __init__(self, owned):
        self.owned = owned

    def __del__(self):
        self.owned.number += 1


def with_a_lock(owned):
    with owned.lock:
        pass


def in_a_global(_):
    global COUNT
    COUNT += 1


def in_place(owned):
    alias = owned.items
    alias += [0]


def through_a_view(owned):
    view = owned.array[:1]
    view += 1


MANY_NAMES = " or ".join(f"owned.name{index}" for index in range(300))
exec(
    compile(
        f"def after_many_names(owned):\n    owned or {MANY_NAMES}\n    owned.number = 5", __file__, "exec"
    )
)

EFFECTS = {
    "an instruction with a prefix": lambda owned: after_many_names(owned),  # noqa: F821
    **{each.__name__: each for each in (in_a_finally_block, in_spite_of_a_handler, for_a_while, on_exit)},
    **{each.__name__: each for each in (with_a_lock, in_a_global, in_place, through_a_view)},
    **{each.__name__: each for each in (in_a_generator_that_is_left, when_it_is_collected)},
    "a closure": lambda owned: owned.bump(),
    "the result of a call": lambda owned: (lambda: owned.items)().append(0),
    "either of two": lambda owned: ([] if owned.number else owned.items).sort(),
    "an unbound method": lambda owned: list.append(owned.items, 0),
    "a method that map calls": lambda owned: list(map(owned.items.append, [0])),
    "a method that pytree calls": lambda owned: tree_map(owned.items.append, [0]),
    "a partial": lambda owned: functools.partial(owned.members.add, 2)(),
    "operator": lambda owned: operator.setitem(owned.table, "b", 2),
    "heapq": lambda owned: heapq.heappush(owned.items, 0),
    "vars": lambda owned: vars(owned).update(number=5),
    "object's setattr": lambda owned: object.__setattr__(owned, "number", 5),
    "a class": lambda owned: setattr(type(owned), "added", 5),
    "a deletion": lambda owned: owned.table.pop("a"),
    "a default": lambda owned: owned.table.setdefault("b", 2),
    "a missing key": lambda owned: owned.missing["key"],
    "an order": lambda owned: owned.ordered.move_to_end("a"),
    "a cache": lambda owned: owned.cached(),
    "a cached property": lambda owned: owned.lazy,
    "numpy's out": lambda owned: np.add(owned.array, 1, out=owned.array),
    "numpy's at": lambda owned: np.add.at(owned.array, 0, 1),
    "numpy's copyto": lambda owned: np.copyto(owned.array, 1),
    "numpy's flat": lambda owned: owned.array.flat.__setitem__(0, 1),
    "an array as a tensor": lambda owned: torch.from_numpy(owned.array).add_(1),
    "a tag": lambda owned: setattr(owned.tensor, "tag", 1),
    "a tensor's flag": lambda owned: owned.tensor.requires_grad_(),
    "a context variable": lambda _: VARIABLE.set(5),
    "the gradient mode": lambda _: torch.set_grad_enabled(not torch.is_grad_enabled()),
    "the seed": lambda _: torch.manual_seed(1),
    "a log": lambda owned: owned.logger.info("called"),
}


def with_hook(monkeypatch, hook):
    """From now on each block calls `hook` with its `context`, and then goes on as it was built."""

    def pooled(context):
        hook(context)
        return context.mean(1, keepdim=True)

    monkeypatch.setattr(toys, "pooled", pooled)


@pytest.mark.parametrize("name", EFFECTS)
def test_a_trace_stops_before_a_side_effect_and_names_its_line(toy_store, monkeypatch, name):
    owned, effect = Owned(), EFFECTS[name]
    with_hook(monkeypatch, lambda _: effect(owned))
    before, model = owned.state(), toys.stack()
    seed = torch.initial_seed()
    aotpress.load(model, toy_store, strict=True)
    with pytest.raises(
        aotpress.GuardError, match=r"at test_allowed\.py:\d+|context variable|leaves gradients"
    ):
        model(*toys.inputs())
    gc.collect()
    assert (owned.state(), torch.initial_seed()) == (before, seed)


@pytest.mark.parametrize(
    "use", [lambda x: x.apply_(abs), lambda x: x.map_(x, max), lambda x: x.map2_(x, x, max)]
)
def test_a_function_of_each_value_runs_eager(toy_store, monkeypatch, use):
    values = torch.ones(2)
    with_hook(monkeypatch, lambda _: use(values))
    report = aotpress.load(model := toys.stack(), toy_store)
    model(*toys.inputs())
    assert report.eager_calls == 3
    assert "hands a tensor's values to a Python function" in report.reasons[0]


def own_things(owned):
    made = {"items": [*owned.items], "array": owned.array + 1, "module": nn.SiLU()}
    made["items"].sort()
    made["array"][0] += 1
    made.setdefault("more", []).append(types.SimpleNamespace(number=owned.number))
    made["more"][0].number += 1
    owned.table.setdefault("a", 2), owned.table.pop("absent", None)
    VARIABLE.reset(VARIABLE.set(5))


HARMLESS = {
    "changing what it has made": lambda owned, _: own_things(owned),
    "arithmetic": lambda owned, _: (
        math.sqrt(sum(owned.items)),
        np.sqrt(owned.array).sum(),
        sorted(owned.table),
    ),
    "a message below the logger's level": lambda owned, _: owned.logger.debug("%s", owned.number),
    "a signature": lambda owned, _: set(inspect.signature(owned.counting).parameters),
    "a tensor's class beside another": lambda _, x: (
        type(x) is list or type(x) in (tuple, dict) or torch.is_tensor(x)
    ),
    "an attribute that a tensor lacks": lambda _, x: getattr(x, "tag", None),
    "the identity of a tensor": lambda owned, x: x is owned.tensor or x in {owned.tensor},
    "a mode for a while": lambda *_: torch.no_grad()(lambda: None)(),
    "strides": lambda _, x: (x.stride(), x.is_contiguous(), x.requires_grad),
    "a check while it is not compiled": lambda _, x: torch.compiler.is_compiling() or x.ndim == 3,
    "the hardware": lambda *_: (torch.cuda.is_available(), torch.backends.cudnn.enabled),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_known_to_be_harmless_stays_compiled(toy_store, monkeypatch, name):
    owned, code = Owned(), HARMLESS[name]
    with_hook(monkeypatch, lambda context: code(owned, context))
    report = aotpress.load(model := toys.stack(), toy_store, strict=True)
    model(*toys.inputs())
    assert report.compiled_calls == 3


def survives(function):
    try:
        function()
    except RuntimeError:
        return False
    return True


def tagged(tensor):
    tensor.is_negative = True
    return tensor


STATE = types.SimpleNamespace(negative=None, by_id={}, members=set())


def remembered(tensor):
    STATE.negative, STATE.by_id[id(tensor)] = tensor, True
    STATE.members.add(tensor)
    return tensor


def as_it_is(tensor):
    return tensor


TELLING = {
    "a tag": (lambda x: getattr(x, "is_negative", False), tagged),
    "identity": (lambda x: x is STATE.negative, remembered),
    "id": (lambda x: id(x) in STATE.by_id, remembered),
    "a set": (lambda x: x in STATE.members, remembered),
    "strides": (lambda x: x.stride(-1) != 1, lambda x: x.mT.contiguous().mT),
    "a gap": (lambda x: not x.is_contiguous(), lambda x: x.repeat(1, 1, 2)[..., : toys.WIDTH]),
    "an offset": (lambda x: x.storage_offset() > 0, lambda x: torch.cat([x, x])[1:]),
    "a parameter": (lambda x: isinstance(x, nn.Parameter), lambda x: nn.Parameter(x, requires_grad=False)),
    "a gradient": (lambda x: x.requires_grad, lambda x: x.requires_grad_()),
    "the class": (lambda x: type(x) is torch.Tensor, as_it_is),
    "the class's name": (lambda x: x.__class__.__name__ == "Tensor", as_it_is),
    "a fake's attribute": (lambda x: not hasattr(x, "fake_mode"), as_it_is),
    "an error of the fake": (lambda x: survives(lambda: bool(x.sum() < math.inf)), as_it_is),
    "the version": (lambda x: x._version > 0, lambda x: x.add_(0)),
    "the trace function": (lambda x: sys.gettrace() is None, as_it_is),
}


@pytest.mark.parametrize("name", TELLING)
def test_what_a_stand_in_cannot_answer_for_an_argument_is_never_assumed(toy_store, monkeypatch, name):
    def pooled(context):
        return context.amax(1, keepdim=True) if is_special(context) else context.mean(1, keepdim=True)

    is_special, make_special = TELLING[name]
    monkeypatch.setattr(toys, "pooled", pooled)
    report, (x, context) = aotpress.load(model := toys.stack(), toy_store), toys.inputs()
    with torch.no_grad():
        for each in (context, special := make_special(context.clone()), context):
            torch.testing.assert_close(model.blocks[0](x, each), toys.Block.forward(model.blocks[0], x, each))
    assert is_special(special) and report.eager_calls > 0
    assert "at test_allowed.py" in report.reasons[-1] or "with the strides" in report.reasons[-1]


class Repairing(nn.Module):
    def forward(self, x):
        return x.sin() if torch.compiler.is_compiling() else x.sin().nan_to_num()


class RepairingWhereNeeded(nn.Module):
    def forward(self, x):
        return x.nan_to_num() if not torch.compiler.is_compiling() and x.isnan().any() else x.sin()


@pytest.mark.parametrize("cls", [Repairing, RepairingWhereNeeded])
def test_code_that_leaves_something_out_while_it_is_compiled_is_refused(tmp_path, cls):
    with pytest.raises(
        aotpress.BuildError, match=r"(while it is compiled|tensor's values), at test_allowed\.py"
    ):
        aotpress.publish(model := cls(), [lambda: model(toys.inputs()[0])], name="repairing", to=tmp_path)


def test_other_threads_are_not_told_that_they_are_compiling(toy_store, monkeypatch):
    def step(recorder, frame):
        (thread := threading.Thread(target=lambda: seen.add(bool(torch.compiler.is_compiling())))).start()
        thread.join()
        here.add(bool(torch.compiler.is_compiling()))
        original(recorder, frame)

    original, seen, here = Recorder._step, set(), set()
    with_hook(monkeypatch, lambda _: torch.compiler.is_compiling())
    monkeypatch.setattr(Recorder, "_step", step)
    aotpress.load(toys.stack(), toy_store)
    assert (seen, here) == ({False}, {False, True})


def test_a_warning_is_given_once_or_on_each_call_as_the_filters_ask(toy_store, monkeypatch):
    with_hook(monkeypatch, lambda _: warnings.warn("old", FutureWarning, stacklevel=1))
    for action, count in (("default", 1), ("always", 3)):
        with warnings.catch_warnings(record=True) as given:
            warnings.simplefilter(action, FutureWarning)
            report = aotpress.load(model := toys.stack(), toy_store)
            model(*toys.inputs())
        assert (sum(str(each.message) == "old" for each in given), report.eager_calls) == (
            count,
            count // 3 * 3,
        )


class Pooling(nn.Module):
    def __init__(self, reduction):
        super().__init__()
        self.pool = Reduce("b n d -> b 1 d", reduction)

    def forward(self, x):
        return einops.rearrange(x + self.pool(x.sin()), "b n d -> n b d")


def test_einops_layers_are_read_and_so_are_the_functions_inside_einops(tmp_path, monkeypatch):
    def runs_compiled():
        before = report.compiled_calls
        torch.testing.assert_close(model(x), Pooling.forward(model, x))
        return report.compiled_calls > before

    model, x = Pooling("mean"), toys.inputs()[0]
    aotpress.publish(model, [lambda: model(x)], name="pooling", to=tmp_path)
    report = aotpress.load(model, tmp_path)
    assert runs_compiled()
    for reduction in ("max", "mean"):
        model.pool = Reduce("b n d -> b 1 d", reduction)
        assert runs_compiled() == (reduction == "mean")
    monkeypatch.setattr(einops._backends.TorchBackend, "transpose", lambda _, x, axes: -x.permute(axes))
    assert not runs_compiled()


def test_a_kernel_that_python_has_registered_anew_is_run(toy_store):
    report, x = aotpress.load(model := toys.stack(), toy_store), toys.inputs()
    with contextlib.ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        stack.callback((library := torch.library.Library("aten", "IMPL"))._destroy)
        library.impl("gelu", lambda x, approximate="none": x.tanh(), toys.DEVICE.upper())
        torch.testing.assert_close(model.blocks[0](*x), toys.Block.forward(model.blocks[0], *x))
    model.blocks[0](*x)
    assert (report.compiled_calls, report.eager_calls) == (1, 1)


def test_one_that_torch_itself_has_registered_anew_keeps_the_graph(toy_store):
    """As torch 2.13 does on import."""
    script = "library = torch.library.Library('aten', 'IMPL'); library.impl('bmm', print, 'CUDA')"
    report, names = aotpress.load(model := toys.stack(), toy_store), {"torch": torch}
    with contextlib.ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        exec(compile(script, torch.__file__, "exec"), names)
        stack.callback(names["library"]._destroy)
        model.blocks[0](*toys.inputs())
    assert (report.compiled_calls, report.reasons) == (1, [])


def raising(*_):
    raise TimeoutError


@pytest.mark.parametrize(
    ("handler", "error"), [(signal.default_int_handler, KeyboardInterrupt), (raising, TimeoutError)]
)
@pytest.mark.parametrize("moment", [1, 60, 120])
def test_what_a_signal_raises_during_a_trace_reaches_the_caller_and_is_not_remembered(
    toy_store, monkeypatch, handler, error, moment
):
    def step(recorder, frame):
        if next(count) == moment:
            signal.raise_signal(signal.SIGUSR1)
        original(recorder, frame)

    def gelu(x, approximate):
        with contextlib.suppress(Exception):  # it must not get the chance
            return original_gelu(x)

    report, original, count = (
        aotpress.load(model := toys.stack(), toy_store),
        Recorder._step,
        itertools.count(1),
    )
    original_gelu, before = F.gelu, signal.signal(signal.SIGUSR1, handler)
    monkeypatch.setattr(F, "gelu", gelu)
    traces._known.cache_clear()
    monkeypatch.setattr(Recorder, "_step", step)
    try:
        with pytest.raises(error):
            model(*toys.inputs())
        assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert sys.gettrace() is None and type(model(*toys.inputs())) is torch.Tensor
    assert (report.compiled_calls, report.reasons) == (3, [])
