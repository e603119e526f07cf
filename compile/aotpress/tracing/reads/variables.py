"""The numbers that a `forward` has read, and how far its trace depends on their values.

A number that the code only compares, or multiplies a tensor by, may change without a new trace. Any other use
*pins* it. Numbers are told apart by identity. Python shares its small ints, so one object may stand for
several reads and for a literal. What is recorded of it is recorded of them all, which can only ask too much.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...core.values import NUMBERS, is_same

Source = int | str
"""The index of a read, or the path of an argument."""

_MAX_DEPTH = 8
_MAX_TERMS = 64
"""How many terms one number may have. A loop that computes with it would slow each call's check."""


@dataclass(frozen=True, eq=False)
class Term:
    """`function(*operands)`, where an operand may be a term. Without a function, its operand is a source."""

    function: Callable[..., Any] | None
    operands: tuple[Any, ...]
    depth: int = 0

    def value(self, found: Mapping[Source, Any]) -> Any:
        if self.function is None:
            return found[self.operands[0]]
        return self.function(*(each.value(found) if type(each) is Term else each for each in self.operands))

    def sources(self) -> Iterator[Source]:
        if self.function is None:
            yield self.operands[0]
        for each in self.operands:
            yield from each.sources() if type(each) is Term else ()


@dataclass(frozen=True)
class Variables:
    """What a trace asks of the numbers that may change, and the graph inputs that it makes of them."""

    conditions: Sequence[tuple[Term, Any]]
    """Each has to give what it gave."""
    scalar_inputs: Sequence[Term | float]

    def sources(self) -> set[Source]:
        terms = (*(term for term, _ in self.conditions), *self.scalar_inputs)
        return {source for each in terms if isinstance(each, Term) for source in each.sources()}

    def scalar_inputs_for(self, found: Mapping[Source, Any]) -> tuple[float, ...] | None:
        """None if the code would take another path with these numbers."""
        try:
            for term, outcome in self.conditions:
                if not is_same(term.value(found), outcome):
                    return None
            return tuple(each.value(found) if isinstance(each, Term) else each for each in self.scalar_inputs)
        except ArithmeticError:
            return None


class VariableLog:
    def __init__(self) -> None:
        self._terms: dict[int, tuple[Any, list[Term]]] = {}
        self._reads: set[int] = set()
        self._pinned: set[Source] = set()
        self._pinned_terms: dict[int, int] = {}
        """By a number's id, how many of its terms are pinned. A small int may have thousands."""
        self._ambiguous: set[int] = set()
        """The ids of the floats that may not come from their terms."""
        self._conditions: dict[Term, Any] = {}
        self._scalar_inputs: list[Term | float] = []

    def add(self, number: float, source: Source) -> None:
        self._note(number, [Term(None, (source,))])
        if isinstance(source, int):
            self._reads.add(source)

    def add_literals(self, constants: Iterable[Any]) -> None:
        """A float in the code may be the very object that a read has found."""
        for each in constants:
            if type(each) is float:
                self._ambiguous.add(id(each))
            elif type(each) in (tuple, frozenset):
                self.add_literals(each)

    def has(self, value: object) -> bool:
        return id(value) in self._terms

    def pin(self, number: object) -> None:
        terms = self._of(number)
        for term in terms[self._pinned_terms.get(id(number), 0) :]:
            if term.function is None and isinstance(term.operands[0], int):
                self._pinned.add(term.operands[0])
            else:
                self._conditions[term] = number
        if terms:
            self._pinned_terms[id(number)] = len(terms)

    def test(self, function: Callable[..., Any], *operands: Any) -> None:
        """The code branches on `function(*operands)`."""
        for term in self._applied(function, operands):
            self._conditions[term] = function(*operands)

    def derive(self, function: Callable[..., Any], *operands: Any) -> Callable[[Any], None]:
        """The code is about to compute `function(*operands)`. What this returns has to get the result."""
        terms = self._applied(function, operands)
        is_ambiguous = any(self.has(each) and self._is_ambiguous(each) for each in operands)

        def note(number: Any) -> None:
            if is_ambiguous and terms:
                self._ambiguous.add(id(number))
            for term in terms:  # so that a division by zero is noticed, even if the result is not used
                self._conditions[Term(type, (term,))] = type(number)
            self._note(number, terms)

        return note

    def take_as_input(self, number: float) -> None:
        self._scalar_inputs.append(self._exact(number) or number)

    def result(self, count: int) -> tuple[Variables, set[int]]:
        """For a trace that keeps `count` reads. With the indices of those whose number may change."""
        conditions = [
            (term, outcome)
            for term, outcome in self._conditions.items()
            if all(isinstance(each, str) or each < count for each in term.sources())
            and not self._pinned.issuperset(term.sources())
        ]
        return Variables(conditions, self._scalar_inputs), self._reads - self._pinned

    def _note(self, number: Any, terms: Collection[Term]) -> None:
        if terms:
            self._terms.setdefault(id(number), (number, []))[1].extend(terms)

    def _of(self, number: object) -> Sequence[Term]:
        return self._terms[id(number)][1] if id(number) in self._terms else ()

    def _is_ambiguous(self, number: object) -> bool:
        return type(number) is not float or id(number) in self._ambiguous

    def _exact(self, number: object) -> Term | None:
        """The one term that gives `number`. Where none is sure to, the number is pinned."""
        if self._is_ambiguous(number) or not self.has(number):
            self.pin(number)
            return None
        first, *others = self._of(number)
        self._conditions |= {Term(is_same, (first, each)): True for each in others}
        return first

    def _applied(self, function: Callable[..., Any], operands: Sequence[Any]) -> list[Term]:
        """One operand may be ambiguous. The others have to be exact, or are pinned."""
        position = next((index for index, each in enumerate(operands) if self.has(each)), 0)
        terms = self._of(operands[position])
        rest = [
            None if index == position else self._exact(each) or each for index, each in enumerate(operands)
        ]
        depth = 1 + max((each.depth for each in (*terms, *rest) if type(each) is Term), default=0)
        is_unsure = self._is_ambiguous(operands[position]) and Term in map(type, rest)
        if is_unsure or depth > _MAX_DEPTH or len(terms) > _MAX_TERMS:
            for each in operands:
                self.pin(each)
            return []
        return [Term(function, (*rest[:position], term, *rest[position + 1 :]), depth) for term in terms]


def are_numbers(*values: object) -> bool:
    return all(type(each) in NUMBERS for each in values)


ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
}
COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
}
