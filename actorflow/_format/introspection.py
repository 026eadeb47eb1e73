"""What a function or another value refers to, for watching a copy's globals and for explaining a failed pickle."""

from __future__ import annotations

import dis
import functools
from contextlib import suppress
from types import CodeType, FunctionType

from actorflow._format.naming import Definition


@functools.lru_cache(maxsize=4096)
def globals_used(code: CodeType) -> tuple[str, ...]:
    """The names of the globals that some code reads, including the code nested in it."""
    names = [op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in globals_used(constant)]
    return tuple(dict.fromkeys(names + inner))


def parts_of(value: object) -> list[tuple[str, object]]:
    """The items, attributes or variables that a value holds, each with a label such as `[0]` or `.name`."""
    if isinstance(value, Definition):
        return [("", value.__wrapped__)]
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, FunctionType):
        scope = {name: value.__globals__.get(name) for name in globals_used(value.__code__)}
        with suppress(ValueError):  # An empty cell.
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            scope.update(zip(value.__code__.co_freevars, cells, strict=True))
        return [(f"'s variable {name}", item) for name, item in scope.items()]
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    return [(f".{name}", getattr(value, name, None)) for name in names if not name.startswith("__")]
