"""Where metrics and tracing hook in. While nothing listens, each hook costs the test of one global."""

from __future__ import annotations

import sys
from typing import Any

from actorflow._model.call_state import Call, Trace
from actorflow._model.objects import Failure
from actorflow._model.scope import scope


class Observer:
    """Hears of calls and runs, on the node's loop. A call that was refused ends without having begun."""

    def call_began(self, call: Call) -> None: ...

    def call_retried(self, call: Call, failure: Failure) -> None: ...

    def call_ended(self, call: Call) -> None: ...

    def run_loaded(self, body: Any) -> None: ...

    def run_left(self, body: Any, finish: Any) -> None:
        """`finish` is None if the run has not ended."""


observers: list[Observer] = []
is_tracing = False


def _propagator() -> Any:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()


def trace_of(context: Any) -> dict[str, str]:
    """The W3C headers that name the span of an OpenTelemetry context, or of the current one."""
    _propagator().inject(trace := dict[str, str](), context)
    return trace


def context_of(trace: dict[str, str] | None) -> Any:
    return _propagator().extract(trace or {})


def current_trace() -> Trace | None:
    """The current span, or else that of the running call."""
    within = scope.get()
    return trace_of(None) or (within.trace if within else None)


def enter(trace: dict[str, str]) -> None:
    """Make a call's span the current one, if OpenTelemetry is loaded here. Each attempt has a context of its own."""
    global is_tracing
    if "opentelemetry.trace" in sys.modules:
        is_tracing = True
        sys.modules["opentelemetry.context"].attach(context_of(trace))
