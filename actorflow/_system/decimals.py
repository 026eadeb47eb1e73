"""Giving each call the `decimal` settings that its program had when its node started.

`decimal` keeps them in a context variable, and calls run in fresh contexts and in other processes.
"""

from __future__ import annotations

import contextvars
import json
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import decimal

_FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
_PYTHONS_OWN = {
    **dict(zip(_FIELDS, (28, "ROUND_HALF_EVEN", -999999, 999999, 1, 0), strict=True)),
    "traps": ["DivisionByZero", "InvalidOperation", "Overflow"],
}

# As JSON: the context for calls, then `DefaultContext`. None while both are as Python made them.
settings: str | None = None
_template: decimal.Context | None = None


def _loaded() -> ModuleType | None:
    module = sys.modules.get("decimal")
    return module if hasattr(module, "getcontext") else None  # Another thread may be importing it.


def _describe(context: decimal.Context) -> dict[str, Any]:
    traps = sorted(signal.__name__ for signal, is_trapped in context.traps.items() if is_trapped)
    return {name: getattr(context, name) for name in _FIELDS} | {"traps": traps}


def _configure(context: decimal.Context, described: dict[str, Any]) -> None:
    for name in _FIELDS:
        setattr(context, name, described[name])
    for signal in list(context.traps):
        context.traps[signal] = signal.__name__ in described["traps"]


def capture() -> None:
    """Take the caller's settings for this process's calls."""
    found = None
    if module := _loaded():
        current = _describe(contextvars.copy_context().run(module.getcontext))
        default = _describe(module.DefaultContext)
        if current != _PYTHONS_OWN or default != _PYTHONS_OWN:
            # A library may have made this thread's context before the program changed `DefaultContext`.
            found = json.dumps([default if current == _PYTHONS_OWN else current, default])
    adopt(found)


def adopt(given: str | None) -> None:
    """Take another process's `settings` for this one's calls."""
    global settings, _template
    if given is None:
        settings = _template = None
    elif given != settings:
        import decimal

        for context, described in zip(
            (template := decimal.Context(), decimal.DefaultContext), json.loads(given), strict=True
        ):
            _configure(context, described)
        settings, _template = given, template


def new_context() -> contextvars.Context:
    """An empty context, but for a copy of the program's decimal settings."""
    context = contextvars.Context()
    if _template is not None:
        context.run(reset)
    return context


def reset() -> None:
    """Undo what earlier calls in this same context did to the decimal settings."""
    if module := _loaded():
        module.setcontext(module.DefaultContext if _template is None else _template.copy())  # It copies the default.
