"""What `load` did to a model, and how its calls have run since."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from ..core.locks import process_lock
from .tally import Tally

logger = logging.getLogger("aotpress")

_MAX_REASONS = 256
_MAX_PRINTED = 8
_SHARED = frozenset(
    ("compiled_calls", "eager_calls", "reasons", "patched", "unserved", "packages", "__dict__")
)

_counting = process_lock()


class _WithTally:
    __slots__ = ("_tally",)  # so that `vars` of a report has its fields alone
    _tally: Tally


@dataclass
class Report(_WithTally):
    """What `load` did. The counts keep running, and include the calls of forks such as ZeroGPU's workers."""

    patched: list[str] = field(default_factory=list)
    """Paths of the modules now running compiled."""
    compiled_calls: int = 0
    eager_calls: int = 0
    """Calls to patched modules that fell back."""
    reasons: list[str] = field(default_factory=list)
    """Why a package was not used, or a call ran eager, each with its cure."""
    unserved: list[str] = field(default_factory=list)
    """Paths of the modules that a package is for, and that do not fit it. They run eager."""
    packages: list[str] = field(default_factory=list)
    """The name and the precision of each package that is in use."""

    def __post_init__(self) -> None:
        self._tally = Tally()

    def __getattribute__(self, name: str) -> Any:
        if name in _SHARED:
            self._refresh()
        return object.__getattribute__(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy holds the figures of this moment."""
        return Report, tuple(map(copy, vars(self).values()))

    def __str__(self) -> str:
        compiled, calls, reasons = self.compiled_calls, self.compiled_calls + self.eager_calls, self.reasons
        patched = (
            "1 module is patched" if len(self.patched) == 1 else f"{len(self.patched)} modules are patched"
        )
        if self.packages:
            patched = f"with {' and '.join(self.packages)}, {patched}"
        share = f"{compiled} of {calls} calls ran compiled"
        if self.unserved:  # their calls are not counted, so there is no share of the whole
            patched, share = f"{patched}, {len(self.unserved)} more run eager", f"{share} in the patched ones"
        else:
            share += f" ({100 * compiled // (calls or 1)}%)"
        lines = [f"aotpress: {patched}, and {share if calls else 'no call has been counted yet'}."]
        lines += (f"- {reason}" for reason in reasons[:_MAX_PRINTED])
        if more := len(reasons[_MAX_PRINTED:]):
            lines.append(f"- and {more} more, in `reasons`")
        return "\n".join(lines)

    def count(self, is_compiled: bool) -> None:
        with _counting:
            _fields(self)["compiled_calls" if is_compiled else "eager_calls"] += 1
            self._tally.count(is_compiled)

    def turn_down(self, reason: str) -> None:
        with _counting:
            if is_new := self._add_reason(reason):
                self._tally.add_reason(reason)
        if is_new:
            logger.warning("aotpress: %s", reason)

    def _add_reason(self, reason: str) -> bool:
        reasons = _fields(self)["reasons"]
        if is_new := reason not in reasons and len(reasons) < _MAX_REASONS:
            reasons.append(reason)
        return is_new

    def _refresh(self) -> None:
        """Adds what forks have counted."""
        with _counting:
            compiled, eager, reasons = self._tally.news()
            _fields(self)["compiled_calls"] += compiled
            _fields(self)["eager_calls"] += eager
            for reason in reasons:
                self._add_reason(reason)


class CombinedReport(Report):
    """The reports of several loads, for the model that they were parts of. Its counts keep running too."""

    __slots__ = ("_parts",)

    def __init__(self, parts: Sequence[tuple[str, Report]]) -> None:
        """Each has the prefix that makes its paths those of the model."""
        super().__init__()
        self._parts = parts

    def _refresh(self) -> None:
        parts = self._parts
        _fields(self).update(
            patched=[prefix + path for prefix, each in parts for path in each.patched],
            compiled_calls=sum(each.compiled_calls for _, each in parts),
            eager_calls=sum(each.eager_calls for _, each in parts),
            reasons=list(dict.fromkeys(reason for _, each in parts for reason in each.reasons)),
            unserved=[prefix + path for prefix, each in parts for path in each.unserved],
            packages=list(dict.fromkeys(title for _, each in parts for title in each.packages)),
        )


def _fields(report: Report) -> dict[str, Any]:
    fields: dict[str, Any] = object.__getattribute__(report, "__dict__")
    return fields
