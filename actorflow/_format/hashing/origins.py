"""What a fingerprint knows of a class or function: a name that survives a move, and apart from that, its module."""

from __future__ import annotations

import dis
import functools
import sys
import typing
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, GenericAlias, UnionType
from typing import Any, NamedTuple

from blake3 import blake3

from actorflow._format.hashing.tokens import utf8
from actorflow._format.modules import module_of
from actorflow._format.names import hashed_name
from actorflow._format.naming import find

_STANDARD = sys.stdlib_module_names - {"__main__"}
# `list[int]`, `int | None` and the like, whose classes differ from one Python to the next.
TYPE_EXPRESSIONS = (GenericAlias, UnionType, type(typing.ClassVar[int]))
_OPERATORS = ("BINARY_OP", "COMPARE_OP")
_CONSTANTS = ("LOAD_CONST", "RETURN_CONST", "LOAD_SMALL_INT", "KW_NAMES")


class Origin(NamedTuple):
    """A class or function. Only its label is hashed; the rest is stored beside the hash, and may safely change."""

    label: str
    qualname: str = ""
    module: str = ""  # Empty for the standard library and actorflow, whose labels say it.
    bytecode: bytes = b""  # Of a function that has no name to go by: Python's minor version, and a digest.
    fields: tuple[tuple[str, bytes], ...] = ()  # Each with the mark of its default, which is empty if it has none.


def is_ours(code: object) -> bool:
    return (getattr(code, "__module__", None) or "").partition(".")[0] == "actorflow"


def named(code: Any, qualname: str | None = None) -> Origin:
    """The origin of something that is known by its name."""
    qualname = qualname or code.__qualname__
    if is_ours(code):  # Ours may move freely, and one that is renamed keeps its first name.
        return Origin(f"actorflow:{hashed_name(code, qualname)}")
    package, *path = (getattr(code, "__module__", None) or "").split(".")
    if package in _STANDARD:  # Its private modules come and go: `_decimal`, `pathlib._local`.
        public = ".".join([package.lstrip("_"), *(part for part in path if not part.startswith("_"))])
        return Origin(f"{public}:{qualname}")
    return Origin(qualname, qualname, module_of(code))


def of_instances(cls: type) -> Origin:
    """The origin that a class's instances have. It differs from that of the class as a value."""
    if issubclass(cls, TYPE_EXPRESSIONS):
        return Origin("typing:[]")
    if issubclass(cls, type):  # Which metaclass a class has is not part of its name.
        cls = type
    origin = named(type_parameters(cls)[0])
    return origin._replace(label=f"{origin.label}()")


def ambiguous_labels(origins: Collection[Origin]) -> set[str]:
    """The labels that several of these origins share."""
    counts = Counter(origin.label for origin in origins)
    return {label for label, count in counts.items() if count > 1}


def type_parameters(cls: type) -> tuple[Any, tuple[Any, ...]]:
    """`Page` and `(Item,)` for the pydantic model `Page[Item]`, whose own name may spell out modules and addresses."""
    generic = vars(cls).get("__pydantic_generic_metadata__")
    return (generic["origin"], generic["args"]) if generic and generic["origin"] else (cls, ())


def class_content(cls: type) -> object:
    base, parameters = type_parameters(cls)
    return named(base), *parameters


def type_expression_content(expression: object) -> object:
    base: Any = typing.get_origin(expression)
    if base is UnionType:
        base = typing.Union
    return base.__name__ if base.__module__ == "typing" else base, typing.get_args(expression)


def function_content(function: FunctionType) -> object:
    """Its name or, where that does not tell it from others, also its code and what it has closed over."""
    origin, code = named(function), function.__code__
    if "<" not in function.__qualname__ and not _has_borrowed_name(function):
        return (origin,)
    closure = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not yet assigned.
            closure[name] = cell.cell_contents
    return _with_code(origin, code), function.__defaults__, function.__kwdefaults__, closure


def _has_borrowed_name(function: FunctionType) -> bool:
    """Whether it has another function's name through `functools.wraps`, as `retrying(3)(fetch)` has."""
    holder = find(function.__module__, function.__qualname__)
    own_name = function.__code__.co_qualname
    return "<" in own_name and isinstance(holder, FunctionType) and holder.__code__.co_qualname != own_name


def code_content(code: CodeType) -> object:
    return (_with_code(Origin(code.co_qualname, code.co_qualname), code),)


@functools.lru_cache(maxsize=1024)
def _with_code(origin: Origin, code: CodeType) -> Origin:
    """Add code to an origin: to its label the code's words, which every Python compiles alike, and its bytecode."""
    words = blake3(utf8(repr(sorted(set(_words(code)))))).hexdigest(8)
    bytecode = bytes([sys.version_info.minor]) + blake3(utf8(_exactly(code))).digest(8)
    return origin._replace(label=f"{origin.label} {words}", bytecode=bytecode)


def _words(constant: object) -> Iterator[str]:
    """The names, constants and operators in some code."""
    if isinstance(constant, CodeType):
        yield from (name for name in constant.co_names if not name.startswith("__"))
        for instruction in dis.get_instructions(constant):
            if instruction.opname == "KW_NAMES":  # Python 3.11 does not look this one up.
                yield from _words(constant.co_consts[instruction.arg or 0])
            elif instruction.opname in _CONSTANTS:
                yield from _words(instruction.argval)
            elif instruction.opname in _OPERATORS and instruction.argrepr != "[]":
                yield instruction.argrepr.removeprefix("bool(").removesuffix(")")
    elif isinstance(constant, slice):
        yield from _words((constant.start, constant.stop, constant.step))
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from _words(item)
    elif constant is not None and not isinstance(constant, bool):
        yield repr(constant)


def _exactly(constant: object) -> str:
    """A text that differs for any two pieces of code that behave differently."""
    if isinstance(constant, CodeType):
        names = constant.co_names, constant.co_varnames, constant.co_freevars
        return repr((constant.co_code, constant.co_exceptiontable, names, list(map(_exactly, constant.co_consts))))
    return repr(sorted(map(_exactly, constant)) if isinstance(constant, frozenset) else constant)
