"""Forks, workers that never exit cleanly, and a full disk."""

import pytest

import toys
from fork_server import FRESH
from processes import printed_json, python

pytestmark = pytest.mark.skipif(toys.DEVICE == "cuda", reason="a process that has used CUDA cannot fork")

SCRIPT = """
import json, os, re, resource, signal, sys, threading, time
from pathlib import Path
import torch, aotpress, toys
from aotpress.serving import runtime
from aotpress.tracing import cache as traces

model, call = toys.stack(), toys.inputs()
expected = model(*call)
report = aotpress.load(model, sys.argv[1])

def in_a_fork(function):
    read, write = os.pipe()
    if not (pid := os.fork()):
        signal.alarm(60)
        os.write(write, json.dumps(function()).encode())
        os._exit(0)
    os.close(write)
    os.waitpid(pid, 0)
    return json.loads(os.read(read, 9999) or "null")

def serve():
    before = report.compiled_calls  # with those of earlier forks
    torch.testing.assert_close(model(*call), expected)
    return report.compiled_calls - before

def without_room():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    return serve(), report.reasons

def without_tracing():
    traces.trace = None
    return serve()

def unpacked_to():
    serve()
    return re.search(r"(/\\S*?)/[^/]+/data/aotinductor/", Path("/proc/self/maps").read_text())[1]

def while_held(lock):
    def hold():
        with lock:
            held.set()
            time.sleep(0.2)
    held = threading.Event()
    threading.Thread(target=hold).start()
    held.wait()
    return in_a_fork(serve)

found = {each.__name__: in_a_fork(each) for each in (without_room, without_tracing)}
locks = (aotpress.serving.report._counting, runtime._opening, traces.tracing_lock)
found["while_held"] = list(map(while_held, locks))
folders = [in_a_fork(unpacked_to) for _ in range(3)]
folders += [unpacked_to(), in_a_fork(lambda: serve() and "/")]
found["kept"] = [os.path.exists(each) for each in folders[:4]]
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def found(toy_store):
    return printed_json(python("-c", SCRIPT, toy_store, **FRESH))


def test_with_no_room_to_unpack_a_package_the_model_runs_eager_and_says_why(found):
    compiled_calls, (reason,) = found["without_room"]
    assert compiled_calls == 0
    assert "unpacked in the temporary folder, which needs room" in reason


def test_a_fork_uses_the_traces_that_loading_made(found):
    assert found["without_tracing"] == 3


def test_a_fork_finds_no_lock_held_by_another_thread(found):
    assert found["while_held"] == [3, 3, 3]


def test_what_ended_workers_have_unpacked_is_removed_and_what_is_in_use_stays(found):
    assert found["kept"] == [False, False, False, True]


def test_a_first_trace_in_which_sympy_makes_the_threads_first_decimal():
    """That sets a context variable, which the model's code may not do."""
    script = """
import inspect, torch
from aotpress.core.calls.call import Call
from aotpress.format.operations import TraceOptions
from aotpress.format.signature import TensorSpec
from aotpress.tracing.trace import Subject, trace

class Block(torch.nn.Module):
    def forward(self, x):
        return x * torch.ones(x.shape[0])

call = Call.bind(inspect.signature((block := Block()).forward), [torch.randn(2)], {})
tensors = {"x": TensorSpec(dtype="float32", device="cpu", shape=("batch",))}
signature = call.signature().model_copy(update={"tensors": tensors, "axes": {"batch": (1, 8)}})
with torch.no_grad():
    print(trace(Subject(block, call, signature, "cpu", 2), {"batch": 2}, TraceOptions(), None).failure)
"""
    process = python("-c", script, **FRESH)
    assert process.stdout.split() == ["None"], process.stderr
