"""Telling a function or class that has moved to another module from a different one with the same name."""

from __future__ import annotations

import contextvars
import importlib
import os
import sys
from contextlib import suppress

from actorflow._format.naming import INTERACTIVE, Definition, find, is_script, origin_of

_SCRIPT = ".py"


def module_of(code: object) -> str:
    """The name of the module that defines a function or class or, for a script, the name of its file."""
    origin = code._address[0] if isinstance(code, Definition) else origin_of(getattr(code, "__module__", None) or "")
    return _short(origin)


def _short(origin: str) -> str:
    return os.path.basename(origin).removesuffix(_SCRIPT) + _SCRIPT if os.sep in origin else origin


def is_same(qualname: str, recorded: str, current: str) -> bool:
    """Whether what the module `recorded` had under this name is what `current` has now. Both come from `module_of`.

    It is, unless the recorded module still has one of its own. That module is imported to see, but no script is run.
    """
    if recorded == current or _is_run_as(recorded, current) or _is_run_as(current, recorded):
        return True
    if recorded == _short(origin_of("__main__")):
        module = "__main__"
    elif recorded.endswith(_SCRIPT) or recorded == INTERACTIVE:
        module = recorded.removesuffix(_SCRIPT)
    elif (module := recorded) not in sys.modules and not is_script(module):
        with suppress(ImportError):
            contextvars.Context().run(importlib.import_module, module)
    other = find(module, qualname.partition(".<locals>")[0])
    return other is None or module_of(other) == current


def _is_run_as(script: str, module: str) -> bool:
    return script == module.rpartition(".")[2] + _SCRIPT
