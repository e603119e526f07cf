"""Reading a frame's stack. These matter most on another Python: `make test PYTHON=python3.12`."""

import ast
import inspect
import sys

import pytest

import aotpress
import toys
from aotpress.tracing.recorder import frames


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the frame itself holds the depth")
def test_the_computed_depth_is_the_one_that_python_has_at_the_start_of_each_line():
    def look(frame, event, _):
        real = frames._InterpreterFrame.from_address(frames._Frame.from_address(id(frame)).frame).stacktop
        if event == "line" and real >= 0:
            found.append(real == frames._stack_tops(frame.f_code)[frame.f_lasti])
        return look

    found = []
    with frames.reporting_instructions(look):
        ast.unparse(ast.parse(inspect.getsource(frames)))
    assert len(found) > 10_000 and all(found)


def test_with_another_layout_nothing_is_read_and_every_call_runs_eager(toy_store, monkeypatch):
    slots = frames._slots
    monkeypatch.setattr(frames, "_slots", lambda frame, count: [each - 8 for each in slots(frame, count)])
    monkeypatch.setattr(frames, "are_readable", frames.are_readable.__wrapped__)
    monkeypatch.setattr(toys, "pooled", lambda context: context.mean(1, keepdim=True))  # for a new trace
    report = aotpress.load(model := toys.stack(), toy_store)
    model(*toys.inputs())
    assert (report.eager_calls, "CPython 3.10 to 3.13 only" in report.reasons[0]) == (3, True)
