"""Wherever a model keeps its state, a change to what it reads is noticed, and no other matters."""

import itertools
import os
import threading
from unittest import mock

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import aotpress
import toys
from aotpress.tracing import cache as traces
from aotpress.tracing.recorder.events import Recorder
from subjects.places import BUILT_WITH, HOLDERS, NUMBERS, ROOTS, Model

X = torch.randn(3, 4, device=toys.DEVICE, generator=torch.Generator(toys.DEVICE).manual_seed(0))


@pytest.fixture(scope="module", autouse=True)
def _environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """One graph serves all the models, since they make the same operations."""
    folder, block = tmp_path_factory.mktemp("state"), Model().block
    aotpress.publish(block, [lambda: block(X)], name="gain", to=folder)
    return folder


def follow(store, model, steps):
    """After each step, the result is right, and compiled just if the number is the one that was built in."""
    number, report = BUILT_WITH, None
    for step in steps:
        if step == "load":
            report = aotpress.load(model.block, store)
        elif step == "unread":
            model.change_what_is_not_read()
        elif len(step) == 2:
            model.change(number := step[0], depth=step[1])
        else:
            report = load_beside_a_change(store, model, *step)
            number = step[0]
        before, fits = report.compiled_calls if report else 0, number == BUILT_WITH and model.is_guarded
        torch.testing.assert_close(
            model.block(X), nn.Linear.forward(model.block, X) + number, msg=model.source
        )
        if report and step == "load":
            assert report.patched or not fits, (model.source, report.reasons)
        if report and report.patched:
            assert (report.compiled_calls > before) == fits, (model.source, report.reasons)


def load_beside_a_change(store, model, number, depth, moment):
    """A second thread makes the change before one of the instructions of the trace, or else after it."""

    def step(recorder, frame):
        original(recorder, frame)
        if next(countdown) == 0:
            change()

    def change():
        (thread := threading.Thread(target=model.change, args=(number, depth))).start()
        thread.join()

    if not model.is_shared:
        model.change(number, depth)
        return aotpress.load(model.block, store)
    original, countdown = Recorder._step, itertools.count(moment, -1)
    traces._known.cache_clear()
    with mock.patch.object(Recorder, "_step", step):
        report = aotpress.load(model.block, store)
    if next(countdown) >= 0:
        change()
    return report


@pytest.mark.parametrize("name", [*HOLDERS, *NUMBERS])
def test_each_place(store, name):
    holders = [HOLDERS[name], NUMBERS["float"]] if name in HOLDERS else [NUMBERS[name]]
    follow(store, Model("global", holders), ["load", "unread", (2.0, 1), (BUILT_WITH, 1), (3.0, 0)])


@pytest.mark.parametrize("name", ["dict", "list in a comprehension", "class", "closure", "dict's values"])
@pytest.mark.parametrize(("before", "after"), [(BUILT_WITH, 2.0), (2.0, BUILT_WITH)])
def test_a_change_by_another_thread_before_each_instruction_is_kept_and_noticed(store, name, before, after):
    model = Model("global", [HOLDERS[name], NUMBERS["float"]])
    for moment in range(10, 50):
        follow(store, model, [(before, 1), (after, 1, moment), (before, 1)])


@settings(max_examples=200, phases=[Phase.generate])  # shrinking takes minutes
@given(
    root=st.sampled_from(list(ROOTS)),
    holders=st.lists(st.sampled_from(list(HOLDERS)), max_size=3),
    number=st.sampled_from(list(NUMBERS)),
    by_steps=st.sets(st.integers(0, 3)),
    changes=st.lists(
        st.just("unread")
        | st.tuples(st.sampled_from([BUILT_WITH, 2.0]), st.integers(0, 4))
        | st.tuples(st.sampled_from([BUILT_WITH, 2.0]), st.integers(0, 4), st.integers(0, 80)),
        min_size=1,
        max_size=4,
    ),
    loaded_after=st.integers(0, 2),
)
def test_state_in_random_places_changed_before_or_after_loading(
    store, root, holders, number, by_steps, changes, loaded_after
):
    chain = []
    for each in [*map(HOLDERS.get, holders), NUMBERS[number]]:
        is_function = hasattr(type(each.make(BUILT_WITH)), "__get__")
        chain += [HOLDERS["tuple"], each] if is_function else [each]  # in a class it would become a method
    follow(store, Model(root, chain, by_steps), [*changes[:loaded_after], "load", *changes[loaded_after:]])


def test_a_reason_names_what_has_changed_and_keeps_the_environment_secret(store):
    model = Model("global", [HOLDERS["dict"], NUMBERS["float"]])
    report = aotpress.load(model.block, store)
    model.change(2.0, depth=1)
    model.block(X)
    assert "`generated.STATE['value']` is 2.0, built for 1.5" in report.reasons[0]

    model = Model("global", [NUMBERS["environment"]])
    report = aotpress.load(model.block, store)
    model.change(31337.0, depth=1)
    model.block(X)
    assert "AOTPRESS_TEST_GAIN']` has changed" in report.reasons[0]
    assert "31337" not in report.reasons[0]


def test_state_that_changes_on_every_call_is_not_traced_for_ever(store, monkeypatch):
    model = Model()
    report = aotpress.load(model.block, store)
    monkeypatch.setattr(traces, "trace", counted := mock.Mock(wraps=traces.trace))
    monkeypatch.setattr(traces, "_RETRY_SECONDS", 0)
    for number in range(100, 200):
        model.change(float(number), depth=0)
        torch.testing.assert_close(model.block(X), nn.Linear.forward(model.block, X) + number)
    assert counted.call_count <= 64
    assert "changes too often" in report.reasons[-1]
    model.change(BUILT_WITH, depth=0)
    model.block(X)
    assert report.compiled_calls == 1
