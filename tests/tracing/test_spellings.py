"""Code that spells the same operations otherwise runs compiled. With another operation it never does."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import aotpress
import toys

# For each step of an attention block: ways to spell it, and then other operations with results of that shape.
STEPS = {
    "halves": (
        [
            lambda x: x.chunk(2, dim=-1),
            lambda x: torch.split(x, 16, 2),
            lambda x: x.split([16, 16], dim=-1),
            lambda x: (x[..., :16], x[:, :, 16:]),
            lambda x: (x.narrow(2, 0, 16), x[..., -16:]),
        ],
        [
            lambda x: x.chunk(2, -1)[::-1],
            lambda x: (x[..., ::2], x[..., 1::2]),
            lambda x: (x[..., 1:17], x[..., 16:]),
        ],
    ),
    "heads": (
        [
            lambda x: x.unflatten(-1, (4, 4)).transpose(1, 2),
            lambda x: x.view(*x.shape[:2], 4, 4).permute(0, 2, 1, 3),
            lambda x: x.reshape(1, -1, 4, 4).movedim(2, 1),
            lambda x: x[:, :, None].unflatten(3, (4, 4)).squeeze(2).swapaxes(-2, -3),
            lambda x: x.contiguous().unflatten(2, (4, 4)).permute(0, 3, 1, 2).permute(0, 3, 2, 1),
        ],
        [lambda x: x.unflatten(-1, (4, 4)).permute(0, 3, 1, 2), lambda x: x.reshape(1, 4, -1, 4)],
    ),
    "scores": (
        [
            lambda q, k: q @ k.mT,
            lambda q, k: torch.matmul(q, k.transpose(-1, -2)),
            lambda q, k: q.matmul(k.transpose(2, 3)),
        ],
        [lambda q, k: k @ q.mT, lambda q, k: (q @ k.mT).mT],
    ),
    "softmax": (
        [lambda x: x.softmax(-1), lambda x: F.softmax(x, dim=3), lambda x: torch.softmax(x.float(), -1)],
        [lambda x: x.softmax(-2), lambda x: x.log_softmax(-1)],
    ),
    "pairs": (
        [
            lambda x: x.unflatten(-1, (-1, 2)).unbind(-1),
            lambda x: ((y := x.view(1, -1, 8, 2))[..., 0], y.select(3, -1)),
        ],
        [lambda x: x.unflatten(-1, (2, -1)).unbind(-2), lambda x: x.unflatten(-1, (-1, 2)).unbind(-1)[::-1]],
    ),
    "joined": (
        [lambda a, b: torch.cat([-b, a], -1), lambda a, b: torch.concat((b.negative(), a), dim=2)],
        [lambda a, b: torch.cat([b, -a], -1), lambda a, b: torch.stack([-b, a], -1).flatten(2)],
    ),
    "power": (
        [
            lambda x: x.pow(2).mean(-1, keepdim=True),
            lambda x: x.square().mean([2], True),
            lambda x: torch.mean(x**2.0, 2, True),
        ],
        [lambda x: x.pow(3).mean(-1, keepdim=True), lambda x: x.pow(2).sum(-1, keepdim=True)],
    ),
    "gated": (
        [
            lambda x, y, w: x * w + y,
            lambda x, y, w: y + w * x,
            lambda x, y, w: torch.add(x.multiply(w), y, alpha=1),
        ],
        [lambda x, y, w: y * w + x, lambda x, y, w: torch.add(y, x * w, alpha=2), lambda x, y, w: x * w - y],
    ),
    "dropout": (
        [lambda x: F.dropout(x, training=False), lambda x: torch.dropout(x, 0.0, True), lambda x: x],
        [lambda x: F.dropout(x, 1.0)],
    ),
    "cast": (
        [
            lambda x, like: x.double().type_as(like),
            lambda x, like: x.to(torch.float64).to(like),
            lambda x, _: x.type(torch.double).float(),
        ],
        [lambda x, like: x.half().type_as(like), lambda x, _: x],
    ),
}


class Attention(nn.Module):
    def __init__(self, **steps):
        super().__init__()
        self.steps = {name: same[0] for name, (same, _) in STEPS.items()} | steps
        self.up = nn.Linear(16, 32)
        self.gate = nn.Parameter(torch.randn(16))
        self.to(toys.DEVICE).requires_grad_(False)

    def forward(self, x):
        steps = self.steps
        q, k = steps["halves"](self.up(x))
        q, k = steps["heads"](q), steps["heads"](k)
        y = (steps["softmax"](steps["scores"](q, k)) @ k).transpose(1, 2).flatten(2)
        y = steps["joined"](*steps["pairs"](steps["dropout"](y)))
        return steps["cast"](steps["gated"](y, steps["power"](x), self.gate).expand_as(x), x)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    model, store = Attention(), tmp_path_factory.mktemp("spellings")
    examples = [lambda size=size: model(toys.inputs(size)[0]) for size in (5, 24)]
    aotpress.publish(model, examples, name="attention", to=store)
    return store


def runs_compiled(model, store):
    report, x = aotpress.load(model, store), toys.inputs(9)[0]
    torch.testing.assert_close(model(x), type(model).forward(model, x))
    return report.compiled_calls == 1


respellings = st.fixed_dictionaries({name: st.sampled_from(same) for name, (same, _) in STEPS.items()})


@settings(max_examples=25)
@given(respellings)
def test_any_spelling_runs_compiled(store, steps):
    assert runs_compiled(Attention(**steps), store)


@pytest.mark.parametrize(("name", "other"), [(name, each) for name in STEPS for each in STEPS[name][1]])
@settings(max_examples=2)
@given(steps=respellings)
def test_with_one_other_operation_it_never_does(store, steps, name, other):
    assert not runs_compiled(Attention(**steps | {name: other}), store)


class Overwrites(nn.Module):
    """Whether `y` sees the write depends on whether it is a view, and on when it was copied."""

    def __init__(self, copies):
        super().__init__()
        self.copies = copies

    def forward(self, x):
        x = x.sin().mT
        y = x.flatten().view(x.shape) if self.copies else x
        x.add_(1)
        return y.cos()


def test_a_reshape_that_may_copy_counts_before_a_write(tmp_path):
    model = Overwrites(copies=False)
    aotpress.publish(model, [lambda: model(toys.inputs(9)[0])], name="writes", to=tmp_path)
    assert runs_compiled(Overwrites(copies=False), tmp_path)
    assert not runs_compiled(Overwrites(copies=True), tmp_path)


@pytest.mark.parametrize("is_a_subclass", [True, False])
def test_the_name_of_a_class_decides_nothing(toy_store, is_a_subclass):
    own = (
        type("Mine", (toys.Block,), {})
        if is_a_subclass
        else type("Mine", (nn.Module,), {"forward": toys.Block.forward})
    )
    for block in (model := toys.stack()).blocks:
        block.__class__ = own
    expected = model(*(arguments := toys.inputs()))
    report = aotpress.load(model, toy_store, strict=True)
    torch.testing.assert_close(model(*arguments), expected)
    assert (report.compiled_calls, report.reasons) == (3, [])


def test_another_class_with_such_weights_is_not_held_against_a_package(toy_store):
    model = nn.ModuleDict({"blocks": nn.ModuleList([nn.Sequential(nn.Linear(16, 16))])})
    report = aotpress.load(model, toy_store)
    assert (report.patched, report.unserved) == ([], [])
    assert "is for this model" in report.reasons[0]
