"""Telling apart the functions of one name by what each is bound to: a closure, a partial's arguments, or `self`.

Data is compared by value, in any process. Other objects, such as clients, can be compared only within one.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import math
import numbers
import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, time, timedelta, tzinfo
from types import FunctionType, MethodType, ModuleType
from typing import Any
from uuid import UUID

from actorflow._format.fingerprint_v1 import fingerprint  # Stored digests must go on matching.
from actorflow._format.naming import Definition
from actorflow._format.secrets import holds_secret

_VALUES = (str, bytes, numbers.Number, type(None), enum.Enum, os.PathLike, date, time, timedelta, tzinfo, UUID, range)
_MOST_PARTS, _DEEPEST = 1000, 20


class Closure:
    """The digests of the values that a function is bound to."""

    def __init__(self, function: Any, brief: bool = False) -> None:
        """If `brief`, the data past the first thousand parts, or twenty levels deep, counts as other objects do."""
        self.digests: dict[str, str] = {}  # By variable, so that an edit may add or remove some.
        self.objects: list[int] = []  # The ids of what is not data. The function keeps those alive.
        self._seen: set[int] = set()
        self._secrets = 0
        self._parts_left = _MOST_PARTS if brief else math.inf
        self._deepest = _DEEPEST if brief else math.inf
        self._describe_binding(function)
        self._describe("", function)

    def _describe_binding(self, function: Any) -> None:
        if isinstance(function, functools.partial):
            self._note_all({f"argument {index}": value for index, value in enumerate(function.args, 1)})
            self._note_all(function.keywords | {"its function": getattr(function.func, "__qualname__", None)})
            self._describe_binding(function.func)
        elif not (inspect.isfunction(function) or inspect.isclass(function)):
            owner = getattr(function, "__self__", function)
            self._note_all({"self": owner if isinstance(owner, (type, ModuleType, *_VALUES)) else type(owner)})
            state: Any = None
            with suppress(TypeError):  # Its state is all in C.
                state = None if isinstance(owner, type | ModuleType) else object.__getstate__(owner)
            for attributes in filter(None, state if isinstance(state, tuple) else [state]):
                self._note_all({f"self.{name}": value for name, value in attributes.items()})

    def _note_all(self, variables: Mapping[str, Any], path: str = "") -> None:
        for name, value in variables.items():
            secrets = self._secrets
            digest = fingerprint(self._describe(f"{path}.{name}", value)).hex()
            # Format 1 hashed credentials too, so its digest of such a variable is not to be compared with this one.
            self.digests[f"{path}.{name}" + " (but for credentials)" * (self._secrets > secrets)] = digest

    def _describe(self, path: str, value: Any) -> Any:
        if isinstance(value, str) and holds_secret(value):  # It must not be stored, and may be rotated.
            self.objects.append(hash(value))
            self._secrets += 1
            return None
        if isinstance(value, _VALUES):
            return value
        if isinstance(value, ModuleType):
            return value.__name__
        if id(value) in self._seen:
            return None
        if len(self._seen) >= self._deepest:
            self.objects.append(id(value))
            return None
        self._seen.add(id(value))
        try:
            return self._describe_parts(path, value)
        finally:
            self._seen.remove(id(value))

    def _describe_parts(self, path: str, value: Any) -> Any:
        if isinstance(value, Definition):
            return self._describe(path, value.__wrapped__), getattr(value, "_given", {}).get("name")
        if isinstance(value, FunctionType):
            return self._describe_function(path, value)
        if isinstance(value, functools.partial):
            parts: Any = [value.func, value.args, value.keywords]
        elif isinstance(value, MethodType):
            parts = [value.__self__, value.__func__]
        elif isinstance(value, type):
            self.objects += [id(value)] * ("<locals>" in value.__qualname__)
            return value.__qualname__
        elif dataclasses.is_dataclass(value):
            parts = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        else:
            parts = vars(value) if hasattr(type(value), "model_fields") else value  # Of pydantic.
        if isinstance(parts, dict | list | tuple | set | frozenset):
            self._parts_left -= len(parts)
            parts = parts if self._parts_left >= 0 else None
        # An empty container is there to be filled, so two are not the same.
        if isinstance(parts, dict) and parts:
            places = {fingerprint(self._describe(path, key)).hex(): item for key, item in parts.items()}
            return {place: self._describe(f"{path}[{place[:6]}]", item) for place, item in places.items()}
        if isinstance(parts, list | tuple | set | frozenset) and (parts or isinstance(parts, tuple | frozenset)):
            if isinstance(parts, set | frozenset):
                return sorted(fingerprint(self._describe(path, item)) for item in parts)
            return [self._describe(f"{path}[{index}]", item) for index, item in enumerate(parts)]
        self.objects.append(id(value))
        return getattr(value, "__qualname__", None) if inspect.isroutine(value) else None

    def _describe_function(self, path: str, function: FunctionType) -> str:
        """Record a nested function's variables, and give its name. Its code is left out, since that may be edited."""
        code = function.__code__
        if "<" in code.co_qualname:
            self.objects += [id(code)] * (code.co_name == "<lambda>")
            defaults = zip(
                reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False
            )
            variables = dict(defaults) | (function.__kwdefaults__ or {})
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                with suppress(ValueError):  # Not yet assigned.
                    variables[name] = cell.cell_contents
            self._note_all(variables, path)
        return function.__qualname__


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    """The variables that both have, with other values."""
    return [name.lstrip(".") for name, digest in ours.items() if theirs.get(name, digest) != digest]
