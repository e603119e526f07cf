"""The `forward` of a patched module: a graph where that is certain to be right, and eager elsewhere."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from ...core.calls.call import Call
from ...core.modules.components import named_modules
from ...core.modules.forward import PATCHED, ForwardWrapper, is_traced, original_forward
from ...core.modules.wrappers import hooked_layer, innermost_forwards
from ...environment import on_zerogpu
from ...errors import GuardError
from ...lora import peft_layers
from ...lora.inputs import uncovered_adapter
from ...precision.emulation import outside_emulation
from ...precision.weight import without_subclass_dispatch
from ...tracing.cache import Current, Watch
from .. import runtime
from ..report import Report
from .candidate import Candidate
from .fallback import eager
from .matcher import Run

_MAX_ROUTES = 256


class _Route(NamedTuple):
    """How calls of one shape are served, for as long as all the checks hold."""

    run: Run | GuardError
    """A graph, or why there is none."""
    checks: Sequence[Callable[[Call], bool]]


class Guard(ForwardWrapper):
    # Without a `__dict__`, since `functools.wraps` would copy that into whatever wraps this `forward`.
    __slots__ = (
        "_is_installed",
        "_is_waiting",
        "_routes",
        "_signature",
        "_snapshots",
        "_strict",
        "_varying",
        "candidates",
        "forecasts",
        "path",
        "report",
    )

    def __init__(
        self,
        module: nn.Module,
        path: str,
        candidates: Sequence[Candidate],
        report: Report,
        strict: bool,
        is_waiting: bool = False,
    ) -> None:
        """`is_waiting` is for a module that does not fit yet. It is patched from its first compiled call."""
        self._is_waiting = is_waiting
        self.module = module
        self.path = path
        self.report = report
        self.candidates = candidates
        self._strict = strict
        self._is_installed = True
        self._signature = inspect.signature(original_forward(module))
        self.forecasts: dict[Hashable, Any] = {}
        """What `estimate` keeps about the module."""
        self._routes: dict[Hashable, _Route] = {}
        self._snapshots: dict[Current, Hashable] = {}
        free = [{*each.graph.signature.factors, *each.graph.signature.unread} for each in candidates]
        self._varying = set.intersection(*free) if free else set()
        """The arguments whose numbers decide nothing, or are checked by the traces."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_traced() or not self._is_installed:
            return type(self.module).forward(self.module, *args, **kwargs)
        try:
            result = self._run(args, kwargs)
        except GuardError as error:
            reason = f"{type(self.module).__name__} cannot run compiled: {error}"
        else:
            if self._is_waiting:
                self._join()
            self.report.count(is_compiled=True)
            return result

        if self._strict:
            raise GuardError(reason)
        if not self._is_waiting:
            self.report.count(is_compiled=False)
            self.report.turn_down(reason)
        return eager(self.module, *args, **kwargs)

    @property
    def signature(self) -> inspect.Signature:
        return self._signature

    @outside_emulation()
    def prepare(self) -> None:
        """On ZeroGPU, whatever is left to the first call is done again for each request."""
        for candidate in self.candidates:
            with suppress(GuardError):  # the call that it concerns will say so
                candidate.prepare(self.module, Watch(self._snapshots), both_spellings=on_zerogpu())
            if candidate.with_lora and on_zerogpu():
                peft_layers.prepare()

    def current_snapshots(self) -> dict[Current, Hashable]:
        return {each: kind for each, kind in self._snapshots.copy().items() if each.snapshot.is_unchanged()}

    def install(self) -> None:
        if previous := guard_of(self.module):
            previous.remove()
        for assign in innermost_forwards(self.module):
            assign(self)
        vars(self.module)["__getstate__"] = self._state_for_a_copy
        self._is_installed = True
        self._listed_in().append(self.path)

    def remove(self) -> None:
        """Where a wrapper keeps it out of reach, it stays and only passes calls on."""
        attributes = vars(self.module)
        is_outermost = attributes.get("forward") is self
        if "forward" in attributes:
            for assign in innermost_forwards(self.module):
                assign(original_forward(self.module))
        if is_outermost:
            del attributes["forward"]
        del attributes["__getstate__"]
        self._is_installed, self._routes, self._snapshots, self.forecasts = False, {}, {}, {}
        self._listed_in().remove(self.path)

    def _listed_in(self) -> list[str]:
        return self.report.unserved if self._is_waiting else self.report.patched

    def _join(self) -> None:
        self._is_waiting = False
        with suppress(ValueError):  # another thread's call was first
            self.report.unserved.remove(self.path)
            self.report.patched.append(self.path)

    def _state_for_a_copy(self) -> dict[str, Any]:
        """A shallow copy would share this guard, and so run the original's weights in place of its own."""
        state: dict[str, Any] = type(self.module).__getstate__(self.module)
        ours = PATCHED if state.get("forward") is self else ("__getstate__",)
        return {name: value for name, value in state.items() if name not in ours}

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if interceptor := runtime.active_interceptor():
            raise GuardError(interceptor, "Call the model outside of that.")
        route = None
        with suppress(GuardError):
            call = Call.bind(self._signature, args, kwargs)
            route = self._routes.get(call.key(self._varying))
        with without_subclass_dispatch():
            is_outdated = route and not all(check(call) for check in route.checks)
        if is_outdated:
            route, self._routes, self.forecasts = None, {}, {}  # they may hold weights that are gone
        if route is None:
            self._signature = inspect.signature(original_forward(self.module))
            call = Call.bind(self._signature, args, kwargs)
            route = self._new_route(call)
        if isinstance(route.run, GuardError):
            raise route.run.after()
        return route.run(call)

    def _has_its_signature(self, _: Call) -> bool:
        now, then = (
            [(name, id(each.default)) for name, each in signature.parameters.items()]
            for signature in (inspect.signature(original_forward(self.module)), self._signature)
        )
        return now == then

    def _new_route(self, call: Call) -> _Route:
        snapshots = self.current_snapshots()
        if len(snapshots) < len(self._snapshots) or len(self._routes) >= _MAX_ROUTES:
            self._routes = {}
        reasons = []
        # A trace would have read the defaults, if there was one.
        checks: list[Callable[[Call], bool]] = [self._has_its_signature]
        for candidate in self.candidates:
            watch = Watch(snapshots)
            try:
                route = _Route(candidate.bind(self.module, call, watch), watch.checks)
                break
            except GuardError as error:
                reasons.append(error.after())
                checks += watch.checks
        else:
            route = _Route(joined_reasons(self.module, reasons), checks)
        self._routes[call.key(self._varying)], self._snapshots = route, snapshots
        return route


def obstacle(module: nn.Module) -> GuardError | None:
    """What the program has done to the module, which says more than where a trace stopped."""
    return uncovered_adapter(module) or hooked_layer(module)


def joined_reasons(module: nn.Module, errors: Sequence[GuardError]) -> GuardError:
    """`errors` has one for each of its graphs."""
    errors = [*filter(None, [obstacle(module)]), *errors]
    causes = "; ".join(dict.fromkeys(each.cause for each in errors))
    return GuardError(causes or "it has no graph", next((each.cure for each in errors if each.cure), None))


def guard_of(module: nn.Module) -> Guard | None:
    """Also where another wrapper has been put around it."""
    guard = getattr(vars(module).get("__getstate__"), "__self__", None)
    return guard if isinstance(guard, Guard) else None


def guards_of(model: Any) -> list[Guard]:
    return list(filter(None, map(guard_of, named_modules(model).values())))


def bare_guard(module: nn.Module, candidate: Candidate) -> Guard:
    """A strict `forward` for one graph, which is not put on the module."""
    return Guard(module, "", [candidate], Report(), strict=True)
