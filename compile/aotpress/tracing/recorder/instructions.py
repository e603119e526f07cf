"""What each instruction of Python 3.10 to 3.13 does with its operands. An unknown one ends the trace."""

from __future__ import annotations

import dis
import importlib
import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FrameType, GeneratorType
from typing import Any, NamedTuple

from torch import Tensor

from ...core.values import ABSENT, LITERALS, NUMBERS
from ..errors import Refusal
from ..operations.fakes import without_modes
from ..reads import steps
from ..reads.variables import ARITHMETIC, COMPARISONS, are_numbers
from . import frames
from .calls import NATIVE, PYTHON, Arguments, Calls, OnResult
from .frames import home, operands
from .reflection import Reflection
from .uses import Uses, is_mutable

_MOVING = frozenset(
    """
    CACHE NOP RESUME PUSH_NULL KW_NAMES EXTENDED_ARG GEN_START RETURN_GENERATOR
    LOAD_CONST LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR LOAD_FAST_LOAD_FAST LOAD_CLOSURE
    STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST DELETE_FAST MAKE_CELL COPY_FREE_VARS
    POP_TOP COPY SWAP DUP_TOP DUP_TOP_TWO ROT_TWO ROT_THREE ROT_FOUR ROT_N
    BUILD_LIST BUILD_TUPLE BUILD_CONST_KEY_MAP BUILD_STRING LIST_APPEND LIST_TO_TUPLE
    MAKE_FUNCTION SET_FUNCTION_ATTRIBUTE CALL_INTRINSIC_1
    JUMP_FORWARD JUMP_ABSOLUTE JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT END_FOR END_SEND
    POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE
    POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE
    RETURN_VALUE RETURN_CONST YIELD_VALUE CLEANUP_THROW
    SETUP_FINALLY POP_BLOCK POP_EXCEPT PUSH_EXC_INFO RERAISE WITH_EXCEPT_START LOAD_ASSERTION_ERROR
    """.split()  # noqa: SIM905
)
"""They move values between the stack, the locals and new containers, or they jump."""
_SYMBOLS = {
    **{"ADD": "+", "SUBTRACT": "-", "MULTIPLY": "*", "TRUE_DIVIDE": "/", "FLOOR_DIVIDE": "//", "MODULO": "%"},
    **{
        "POWER": "**",
        "MATRIX_MULTIPLY": "@",
        "AND": "&",
        "OR": "|",
        "XOR": "^",
        "LSHIFT": "<<",
        "RSHIFT": ">>",
    },
}
"""Python 3.10 has an instruction for each operator."""


class Instruction(NamedTuple):
    handler: Callable[[Interpreter, FrameType, Instruction], OnResult | None]
    name: str
    number: int
    value: Any
    """What `number` stands for, such as a name or an operator. For a call, the names of its keywords."""


class Interpreter:
    """Each handler runs just before its instruction. It may say what becomes of the results."""

    def __init__(self, uses: Uses, calls: Calls, reflection: Reflection) -> None:
        self._uses = uses
        self._calls = calls
        self._reflection = reflection
        self._log = uses.log
        self._variables = uses.log.variables

    def load_global(self, frame: FrameType, instruction: Instruction) -> None:
        log = self._log
        if log.entry(log.root(frame.f_globals, home(frame)), instruction.value) is ABSENT:
            log.entry(log.root(frame.f_builtins, "builtins"), instruction.value)

    def store_global(self, frame: FrameType, instruction: Instruction) -> None:
        self.load_global(frame, instruction)
        raise self._log.write_to(frame.f_globals, instruction.value, f"{home(frame)}.{instruction.value}")

    def load_cell(self, frame: FrameType, instruction: Instruction) -> None:
        self._log.cell(
            frames.cell(frame, instruction.number), f"{instruction.value} in {frame.f_code.co_name}"
        )

    def store_cell(self, frame: FrameType, instruction: Instruction) -> None:
        if self._log.is_known(cell := frames.cell(frame, instruction.number)):
            self.load_cell(frame, instruction)
            raise self._log.write_to(cell, path=f"{instruction.value} in {frame.f_code.co_name}")

    def load_attribute(self, frame: FrameType, instruction: Instruction) -> OnResult:
        return self._calls.attribute(frame, operands(frame, 1)[0], instruction.value)

    def load_from_super(self, frame: FrameType, instruction: Instruction) -> None:
        function, cls, owner = operands(frame, 3)
        if function is not super:
            raise Refusal("it has replaced `super`")
        self._log.attribute(super(cls, owner), instruction.value)

    def store_attribute(self, frame: FrameType, instruction: Instruction) -> None:
        owner = operands(frame, 1)[0]
        if issubclass(type(owner), Tensor):
            self._uses.use(*operands(frame, 2 if instruction.name == "STORE_ATTR" else 1))
        self._uses.store_attribute(owner, instruction.value)

    def load_item(self, frame: FrameType, instruction: Instruction) -> OnResult:
        container, *key = operands(frame, 3 if instruction.name == "BINARY_SLICE" else 2)
        self._uses.subscript(container, key[0] if len(key) == 1 else tuple(key))
        return PYTHON

    def store_item(self, frame: FrameType, instruction: Instruction) -> None:
        count = {"STORE_SLICE": 4, "STORE_SUBSCR": 3, "DELETE_SUBSCR": 2}[instruction.name]
        found = operands(frame, count)
        *value, container, key = (*found[:2], tuple(found[2:])) if count == 4 else found
        self._uses.store_item(container, key)
        if not issubclass(type(container), dict | list):
            self._uses.use(*value)
        elif count == 4 or type(key) is slice:
            self._uses.look(*value or [None])

    def contains(self, frame: FrameType, _: Instruction) -> OnResult:
        key, container = operands(frame, 2)
        if self._variables.has(key) and type(container) in (set, frozenset, list, tuple, range):
            self._uses.use(container)
            if type(container) is range or all(type(each) in LITERALS for each in container):
                self._variables.test(_is_in, key, container if type(container) is range else tuple(container))
                return NATIVE
        if issubclass(type(container), dict) or type(container).__name__ == "mappingproxy":
            self._uses.item(container, key)
        else:
            self._uses.look(container)
            self._compare(frame, key, container, *steps.leaves([container]))
        return NATIVE

    def binary(self, frame: FrameType, instruction: Instruction) -> OnResult:
        (left, right), symbol = operands(frame, 2), instruction.value.removesuffix("=")
        if are_numbers(left, right) and symbol in ARITHMETIC:
            return OnResult(True, self._variables.derive(ARITHMETIC[symbol], left, right))
        if symbol != instruction.value and is_mutable(type(left)):
            self._uses.require_own(left)
        is_scaling = symbol == "*" and any(issubclass(type(each), Tensor) for each in (left, right))
        self._uses.use(*(each for each in (left, right) if not (is_scaling and type(each) in NUMBERS)))
        return NATIVE

    def compare(self, frame: FrameType, instruction: Instruction) -> OnResult:
        left, right = operands(frame, 2)
        if are_numbers(left, right):
            self._variables.test(COMPARISONS[instruction.value], left, right)
        else:
            self._compare(frame, left, right)
        return NATIVE

    def compare_identity(self, frame: FrameType, _: Instruction) -> None:
        left, right = operands(frame, 2)
        if are_numbers(left, right):
            self._uses.use(left, right)
        self._reflection.compare(frame, left, right)

    def truth(self, frame: FrameType, _: Instruction) -> OnResult:
        if type(value := operands(frame, 1)[0]) in NUMBERS:
            self._variables.test(operator.truth, value)
        else:
            self._uses.look(value)
        return NATIVE

    def iterate(self, frame: FrameType, instruction: Instruction) -> OnResult:
        self._uses.look(source := operands(frame, 2 if instruction.name in ("SEND", "YIELD_FROM") else 1)[0])
        if instruction.name in ("DICT_MERGE", "DICT_UPDATE") and type(source) is not dict:
            self._log.attribute(source, "keys")
        return PYTHON if type(source) is GeneratorType or instruction.name == "GET_ITER" else NATIVE

    def use(self, frame: FrameType, instruction: Instruction) -> OnResult:
        self._uses.use(*operands(frame, instruction.value))
        return NATIVE

    def use_keys(self, frame: FrameType, instruction: Instruction) -> OnResult:
        self._uses.use(*operands(frame, 2 * instruction.value)[::2])
        return NATIVE

    def match_class(self, frame: FrameType, instruction: Instruction) -> None:
        subject, cls, names = operands(frame, 3)
        self._reflection.isinstance(frame, subject, cls)
        positional = self._log.class_attribute(cls, "__match_args__")
        for name in (*names, *(positional[: instruction.number] if type(positional) is tuple else ())):
            self._calls.attribute(frame, subject, name)

    def enter(self, frame: FrameType, _: Instruction) -> None:
        manager = operands(frame, 1)[0]
        self._uses.look(manager)
        if not hasattr(getattr(type(manager), "__enter__", None), "__code__"):
            raise Refusal(f"it enters a `{type(manager).__name__}`, which is not known to be pure")

    def raise_(self, frame: FrameType, instruction: Instruction) -> OnResult:
        self._calls.hand_over(*operands(frame, instruction.number))
        return NATIVE

    def prepare_call(self, frame: FrameType, instruction: Instruction) -> None:
        """Python 3.11 takes a bound method apart here."""
        self._log.unwrap(operands(frame, instruction.number + 2)[0])

    def call(self, frame: FrameType, instruction: Instruction) -> OnResult:
        has_names = instruction.name.endswith("_KW")
        count = instruction.number + has_names + (1 if instruction.name.startswith("CALL_FUNCTION") else 2)
        function, *values = operands(frame, count)
        names = values.pop() if has_names else instruction.value
        split = len(values) - len(names)
        keywords = dict(zip(names, values[split:], strict=True))
        return self._calls.call(function, Arguments(values[:split], keywords, frame))

    def call_unpacked(self, frame: FrameType, instruction: Instruction) -> OnResult:
        count = 2 + (instruction.number & 1) + (sys.version_info >= (3, 13))
        function, args, *keywords = operands(frame, count)
        self._uses.look(args)
        if issubclass(type(args), tuple | list):
            return self._calls.call(function, Arguments(steps.items(args, None), dict(*keywords), frame))
        # Only running the iterator would give the arguments.
        self._calls.hand_over(function, args, *keywords)
        return NATIVE

    def import_module(self, frame: FrameType, instruction: Instruction) -> None:
        """Now, and unobserved, since a module's code would end the trace. Eager imports it just the same."""
        level, names = operands(frame, 2)
        with suppress(ImportError), without_modes():
            importlib.__import__(instruction.value, frame.f_globals, None, names, level)
        if not level:
            self._log.item(self._log.root(sys.modules, "sys.modules"), instruction.value)

    def refuse(self, _: FrameType, instruction: Instruction) -> None:
        raise Refusal(f"it runs the instruction {instruction.name}, which aotpress does not follow")

    def _compare(self, frame: FrameType, value: Any, *others: Any) -> None:
        """The class of a stand-in may be compared with one that eager's is not either."""
        self._reflection.compare(frame, value, *others)
        self._uses.use(*(each for each in (value, *others) if not self._uses.is_a_stand_ins_class(each)))


def _is_in(key: object, container: Any) -> bool:
    return key in container


def _named(handler: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), handler)


_HANDLERS = {
    **_named(Interpreter.load_global, "LOAD_GLOBAL"),
    **_named(Interpreter.store_global, "STORE_GLOBAL DELETE_GLOBAL"),
    **_named(Interpreter.load_cell, "LOAD_DEREF"),
    **_named(Interpreter.store_cell, "STORE_DEREF DELETE_DEREF"),
    **_named(Interpreter.load_attribute, "LOAD_ATTR LOAD_METHOD IMPORT_FROM"),
    **_named(Interpreter.load_from_super, "LOAD_SUPER_ATTR"),
    **_named(Interpreter.store_attribute, "STORE_ATTR DELETE_ATTR"),
    **_named(Interpreter.load_item, "BINARY_SUBSCR BINARY_SLICE"),
    **_named(Interpreter.store_item, "STORE_SUBSCR DELETE_SUBSCR STORE_SLICE"),
    **_named(Interpreter.contains, "CONTAINS_OP"),
    **_named(Interpreter.binary, "BINARY_OP"),
    **_named(Interpreter.compare, "COMPARE_OP"),
    **_named(Interpreter.compare_identity, "IS_OP"),
    **_named(Interpreter.truth, "TO_BOOL UNARY_NOT JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP"),
    **{
        f"POP_JUMP{direction}_IF_{truth}": Interpreter.truth
        for direction in ("", "_FORWARD", "_BACKWARD")
        for truth in ("TRUE", "FALSE")
    },
    **_named(Interpreter.iterate, "GET_ITER FOR_ITER GET_YIELD_FROM_ITER SEND YIELD_FROM UNPACK_SEQUENCE"),
    **_named(Interpreter.iterate, "UNPACK_EX LIST_EXTEND DICT_MERGE DICT_UPDATE GET_LEN"),
    **_named(Interpreter.iterate, "MATCH_SEQUENCE MATCH_MAPPING"),
    **_named(Interpreter.match_class, "MATCH_CLASS"),
    **_named(Interpreter.enter, "BEFORE_WITH SETUP_WITH"),
    **_named(Interpreter.raise_, "RAISE_VARARGS"),
    **_named(Interpreter.call, "CALL CALL_KW CALL_FUNCTION CALL_FUNCTION_KW CALL_METHOD"),
    **_named(Interpreter.prepare_call, "PRECALL"),
    **_named(Interpreter.call_unpacked, "CALL_FUNCTION_EX"),
    **_named(Interpreter.import_module, "IMPORT_NAME"),
}
_OPERANDS_USED: dict[str, Callable[[int], int]] = {
    **_named(lambda _: 1, "UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT SET_ADD SET_UPDATE"),
    **_named(lambda _: 1, "FORMAT_SIMPLE CONVERT_VALUE CHECK_EXC_MATCH JUMP_IF_NOT_EXC_MATCH"),
    **_named(lambda _: 2, "FORMAT_WITH_SPEC MATCH_KEYS"),
    **_named(int, "BUILD_SLICE BUILD_SET"),
    "FORMAT_VALUE": lambda flags: 1 + bool(flags & 4),
}


@lru_cache(maxsize=4096)
def instructions(code: CodeType) -> dict[int, Instruction]:
    """Those that do more than move values, by the offset at which the trace function is called for each."""
    found, keywords, start = {}, (), None
    for each in dis.get_instructions(code):
        start = each.offset if start is None or sys.version_info >= (3, 12) else start
        if each.opname == "KW_NAMES":
            keywords = code.co_consts[each.arg or 0]
        elif instruction := _decoded(each, keywords):
            found[start], keywords = instruction, keywords if each.opname == "PRECALL" else ()
        if each.opname != "EXTENDED_ARG":  # before Python 3.12, the call comes at the first prefix
            start = None
    return found


def _decoded(each: dis.Instruction, keywords: tuple[str, ...]) -> Instruction | None:
    name, number = each.opname, each.arg or 0
    kind, _, operation = name.partition("_")
    if kind in ("BINARY", "INPLACE") and operation in _SYMBOLS:
        return Instruction(Interpreter.binary, name, number, _SYMBOLS[operation] + "=" * (kind == "INPLACE"))
    if name == "CALL_INTRINSIC_1" and each.argrepr == "INTRINSIC_UNARY_POSITIVE":
        return Instruction(Interpreter.use, name, number, 1)
    if name in _OPERANDS_USED:
        return Instruction(Interpreter.use, name, number, _OPERANDS_USED[name](number))
    if name in ("BUILD_MAP", "MAP_ADD"):
        return Instruction(Interpreter.use_keys, name, number, number if name == "BUILD_MAP" else 1)
    value = each.argrepr if name == "BINARY_OP" else keywords if kind == "CALL" else each.argval
    return (
        None if name in _MOVING else Instruction(_HANDLERS.get(name, Interpreter.refuse), name, number, value)
    )
