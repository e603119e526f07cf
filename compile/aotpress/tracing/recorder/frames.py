"""The operands of the instruction that a frame is about to run.

Python gives a trace function the frame, and no way to see its value stack. So this reads CPython's own
structs, as profilers do. Their layout is fixed within a minor version. Nothing is written to them.
"""

from __future__ import annotations

import dis
import inspect
import sys
import sysconfig
from ctypes import Structure, c_int, c_ssize_t, c_void_p, py_object, sizeof
from functools import cache, lru_cache
from types import CodeType, FrameType
from typing import Any

from ..operations.fakes import TraceFunction

_POINTER = sizeof(c_void_p)
_NEVER_FALL_THROUGH = (
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
    *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
)


class _Frame310(Structure):
    """`struct _frame` of Python 3.10, in Include/cpython/frameobject.h."""

    _fields_ = (
        ("head", c_ssize_t * 3),
        ("back_code_builtins_globals_locals", c_void_p * 5),
        ("valuestack", c_void_p),
        ("trace", c_void_p),
        ("stackdepth", c_int),
    )


class _Frame(Structure):
    """`struct _frame` from Python 3.11, in Include/internal/pycore_frame.h."""

    _fields_ = (("head", c_ssize_t * 2), ("back", c_void_p), ("frame", c_void_p))


class _InterpreterFrame(Structure):
    """`_PyInterpreterFrame`, in the same header. The versions order its first pointers differently."""

    _fields_ = (("pointers", c_void_p * 8), ("stacktop", c_int), ("flags", c_int), ("localsplus", c_void_p))


def operands(frame: FrameType, count: int) -> list[Any]:
    """Those in the top `count` slots of its stack. An empty slot, as a call may have, is left out."""
    slots = _slots(frame, count)
    return [py_object.from_address(each).value for each in slots if c_void_p.from_address(each).value]


def cell(frame: FrameType, index: int) -> Any:
    """The cell that an instruction with this argument loads from or stores to."""
    if sys.version_info >= (3, 11):
        first = _Frame.from_address(id(frame)).frame + _InterpreterFrame.localsplus.offset
    else:
        count = len(frame.f_code.co_cellvars) + len(frame.f_code.co_freevars)
        first = _Frame310.from_address(id(frame)).valuestack - count * _POINTER
    return py_object.from_address(first + index * _POINTER).value


def home(frame: FrameType) -> str:
    """The name of the module that its code is in."""
    return str(frame.f_globals.get("__name__"))


def reporting_instructions(callback: Any) -> TraceFunction:
    """Python 3.12 reports instructions only if some frame has asked before the trace function is set."""
    sys._getframe().f_trace_opcodes = True
    return TraceFunction(callback)


@cache
def are_readable() -> bool:
    """In this interpreter. A wrong address would end the process, so it first looks for two that it knows."""
    is_usual = object.__basicsize__ == 2 * _POINTER and not sysconfig.get_config_var("Py_GIL_DISABLED")
    if not (sys.implementation.name == "cpython" and sys.version_info < (3, 14) and is_usual):
        return False
    first, second = object(), object()
    found: list[int | None] = []

    def look(frame: FrameType, event: str, _: object) -> Any:
        frame.f_trace, frame.f_trace_opcodes = look, True
        if event == "opcode" and frame.f_code.co_code[frame.f_lasti] == dis.opmap["IS_OP"]:
            found.extend(c_void_p.from_address(each).value for each in _slots(frame, 2))
        return look

    with reporting_instructions(look):
        (lambda: first is second)()
    return found == [id(first), id(second)]


def _slots(frame: FrameType, count: int) -> range:
    if sys.version_info >= (3, 11):
        address = _Frame.from_address(id(frame)).frame
        if sys.version_info >= (3, 12):
            depth = _stack_tops(frame.f_code)[frame.f_lasti]
        else:
            depth = _InterpreterFrame.from_address(address).stacktop
        top = address + _InterpreterFrame.localsplus.offset + depth * _POINTER
    else:
        whole = _Frame310.from_address(id(frame))
        top = whole.valuestack + whole.stackdepth * _POINTER
    return range(top - count * _POINTER, top, _POINTER)


@lru_cache(maxsize=4096)
def _stack_tops(code: CodeType) -> dict[int, int]:
    """`stacktop` before each instruction. From Python 3.12, the frame does not hold it at that moment."""
    bytecode: Any = dis.Bytecode(code)
    listed = list(bytecode)
    indices = {each.offset: index for index, each in enumerate(listed)}
    resumes = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    waiting = [(0, int(sys.version_info < (3, 13) and bool(code.co_flags & resumes)))]
    waiting += [(each.target, each.depth + each.lasti + 1) for each in bytecode.exception_entries]
    depths: dict[int, int] = {}
    while waiting:
        offset, depth = waiting.pop()
        is_new = offset not in depths
        if depths.setdefault(offset, depth) != depth or not 0 <= depth <= code.co_stacksize + 1:
            raise ValueError(f"the stack of `{code.co_name}` has no fixed depth")
        each = listed[indices[offset]]
        if is_new and each.opcode in dis.hasjrel:
            waiting.append((each.argval, depth + dis.stack_effect(each.opcode, each.arg, jump=True)))
        if is_new and each.opname not in _NEVER_FALL_THROUGH:
            after = depth + dis.stack_effect(each.opcode, each.arg, jump=False)
            waiting.append((listed[indices[offset] + 1].offset, after))
    variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    return {offset: variables + depth for offset, depth in depths.items()}
