"""Turning a value into its token, and noting the classes and functions in it.

A container's token is made from its parts' tokens, which are remembered, so what is shared is hashed once. A long
list is hashed by columns, and what leads to a cycle is hashed as a graph.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from marshal import dumps
from typing import Any

from blake3 import blake3

from actorflow._format.fields import Field, fields_of, private_fields_of
from actorflow._format.hashing import origins
from actorflow._format.hashing.aliases import Rename, renaming
from actorflow._format.hashing.columns import SORTABLE, Kind, digest_of_many
from actorflow._format.hashing.cycles import Vertex, graph_digest
from actorflow._format.hashing.digests import default_mark
from actorflow._format.hashing.objects import reader_of
from actorflow._format.hashing.origins import Origin
from actorflow._format.hashing.tokens import LONG_TEXT, NUMBERS, VERSION, Defaults, Label, Token, utf8

# A label, the parts' names (or `_UNORDERED`, or None for a sequence), the parts, and the defaults of the named ones.
_Layout = tuple[Label, Any, Sequence[Any], Defaults | None]
_UNORDERED = False
_UNFINISHED = b""
_LEAVES = NUMBERS | {str, bytes}
_MANY = 16
_LONG_TOKEN = 128
_DEEPEST = 1_000_000


class _CycleError(Exception):
    """A value that is still unfinished was met again. All that are unfinished lead to that cycle, and stay so."""


def tokens_of(
    values: Sequence[Any], defaults_of: Callable[[Origin], Defaults] | None = None, rename: Rename | None = None
) -> tuple[list[Token], Collection[Origin]]:
    """The values' tokens, and the classes and functions that they hold.

    `defaults_of` replaces the classes' own defaults, and `rename` the names of enum members.
    """
    hasher = _Hasher(defaults_of, rename, ())
    tokens = list(map(hasher.whole, values))
    if len(hasher.met) > 1 and (ambiguous := origins.ambiguous_labels(hasher.met)):
        hasher = _Hasher(defaults_of, rename, ambiguous)
        tokens = list(map(hasher.whole, values))
    return tokens, hasher.met


class _Hasher:
    """Makes the tokens of one call's arguments, and collects their classes and functions in `met`."""

    __slots__ = ("_ambiguous", "_defaults_of", "_has_cycles", "_held", "_kinds", "_rename", "_tokens", "met")

    def __init__(
        self, defaults_of: Callable[[Origin], Defaults] | None, rename: Rename | None, ambiguous: Collection[str]
    ) -> None:
        self._defaults_of, self._rename, self._ambiguous = defaults_of, rename, ambiguous
        self.met: set[Origin] = set()
        self._kinds: dict[type, Kind] = {}
        self._tokens: dict[int, bytes] = {}
        self._held: list[object] = []  # So that no id is used again.
        self._has_cycles = False

    def whole(self, value: object) -> Token:
        """The token of any value, however deep or cyclic."""
        try:
            try:
                return self.token(value)
            except _CycleError:
                return self._graph_token(value)
        except RecursionError:
            self._hash_from_below(value)
            return self._tokens[id(value)] or self._graph_token(value)

    def token(self, value: Any) -> Token:
        """The token of a value. Raises `_CycleError` if the value leads to a cycle."""
        cls = type(value)
        if cls in NUMBERS or (cls is str and len(value) < LONG_TEXT):
            return value  # type: ignore[no-any-return]
        if cls is bytes and len(value) < _LONG_TOKEN:
            return dumps(value, VERSION)
        if (token := self._tokens.get(id(value))) is not None:
            if token is _UNFINISHED:
                raise _CycleError
            return token
        self._tokens[id(value)] = _UNFINISHED
        self._held.append(value)
        if cls is str:
            token = b"t" + blake3(utf8(value)).digest()
        elif cls is bytes:
            token = b"b" + blake3(value).digest()
        else:
            label, names, parts, defaults = self._layout(value)
            if names is None and len(parts) >= _MANY:
                if self._has_cycles and _UNFINISHED in map(self._tokens.get, map(id, parts)):
                    raise _CycleError  # Sooner than the columns would find it.
                token = dumps((label, digest_of_many(parts, self)), VERSION)
            else:
                tokens = []
                for part in parts:
                    cls = type(part)
                    is_own = cls in NUMBERS or (cls is str and len(part) < LONG_TEXT)
                    tokens.append(part if is_own else self.token(part))
                token = _joined(label, names, tokens, defaults)
        self._tokens[id(value)] = token
        return token

    def _layout(self, value: Any) -> _Layout:
        """Take a container or an object apart."""
        cls = type(value)
        if cls is dict:
            if set(map(type, value)) not in SORTABLE:
                return "dict", _UNORDERED, list(value.items()), None
            keys = sorted(value)
            items = list(map(value.__getitem__, keys))
            return ("dict", keys, items, None) if len(keys) < _MANY else ("dict", None, (keys, items), None)
        if cls is list or cls is tuple:
            return cls is list, None, value, None
        if cls is set or cls is frozenset:
            if set(map(type, value)) in SORTABLE:
                return cls.__name__, None, sorted(value), None
            return cls.__name__, _UNORDERED, list(value), None
        if cls is Origin:
            return ("name", self._label(value)), None, (), None
        kind = self._kinds.get(cls) or self.kind(cls)
        content = kind.read(value)
        if type(content) is dict and set(map(type, content)) in SORTABLE:
            names = sorted(content)
            return kind.label, names, list(map(content.__getitem__, names)), kind.defaults
        return kind.label, None, content if type(content) is tuple else (content,), None

    def kind(self, cls: type) -> Kind:
        """How to hash a class's instances in this value."""
        if (kind := self._kinds.get(cls)) is None:
            kind, is_cheap = _kind_of(cls)
            self.met.add(kind.origin)
            if kind.label in self._ambiguous:
                kind = kind._replace(label=self._label(kind.origin))
            elif self._defaults_of:
                kind = kind._replace(defaults=self._defaults_of(kind.origin))
            if self._rename:
                kind = kind._replace(read=renaming(cls, kind.read, self._rename))
            if not is_cheap:
                kind = Kind(kind.origin, kind.label, _remembering(kind.read), kind.defaults)
            self._kinds[cls] = kind
        return kind

    def _label(self, origin: Origin) -> Label:
        """The label of a class or function, or its whole origin if another in this value has the same label."""
        self.met.add(origin)
        return tuple(origin) if origin.label in self._ambiguous else origin.label

    def _graph_token(self, root: object) -> bytes:
        """The token of a value that leads to a cycle, from the graph of the parts that do."""
        self._has_cycles = True
        nodes, numbers, graph = [root], {id(root): 0}, []
        for node in nodes:
            label, names, parts, defaults = self._layout(node)
            tokens, edges = list[Token](), list[tuple[int, int]]()
            for part in parts:
                try:
                    tokens.append(self.token(part))
                except _CycleError:
                    number = numbers.setdefault(id(part), len(nodes))
                    if number == len(nodes):
                        nodes.append(part)
                    tokens.append(_UNFINISHED)
                    edges.append((0 if names is _UNORDERED else len(edges), number))
            graph.append(Vertex(_joined(label, names, tokens, defaults), edges))
        return b"g" + graph_digest(graph, 0)

    def _hash_from_below(self, root: object) -> None:
        """Hash the innermost parts first, so that no recursion goes deep."""
        self._tokens.clear()
        self._has_cycles = True
        stack: list[tuple[object, Iterator[Any]]] = []

        def enter(value: object) -> None:
            if len(stack) > _DEEPEST:
                raise RecursionError("it is nested without end")
            self._tokens[id(value)] = _UNFINISHED
            self._held.append(value)
            _, _, parts, _ = self._layout(value)
            stack.append((value, iter(parts)))

        enter(root)
        while stack:
            value, parts = stack[-1]
            for part in parts:
                if type(part) not in _LEAVES and id(part) not in self._tokens:
                    enter(part)
                    break
            else:
                stack.pop()
                del self._tokens[id(value)]
                with suppress(_CycleError):
                    self.token(value)


def _joined(label: Label, names: Any, tokens: list[Token], defaults: Defaults | None) -> bytes:
    """The token of a container, from its parts' tokens. Fields that hold their defaults are left out."""
    if names is _UNORDERED:
        tokens = list(sorted([dumps(token, VERSION) for token in tokens]))  # noqa: C413 - widens the type
    elif defaults:
        named, names, tokens = zip(names, tokens, strict=True), [], []
        for name, token in named:
            if name not in defaults or default_mark(token) != defaults[name]:
                names.append(name)
                tokens.append(token)
    data = dumps((label, names, tokens), VERSION)
    return data if len(data) < _LONG_TOKEN else b"#" + blake3(data).digest()


def _remembering(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap a reader so that it reads each object once."""
    known: dict[int, tuple[object, object]] = {}

    def remembered(value: object) -> object:
        if (entry := known.get(id(value))) is None:
            entry = known[id(value)] = value, read(value)
        return entry[1]

    return remembered


@functools.lru_cache(maxsize=1024)
def _kind_of(cls: type) -> tuple[Kind, bool]:
    """How to hash a class's instances, and whether they are cheap to read."""
    reader = reader_of(cls)
    named = fields_of(cls)
    every = () if named is None else (*named, *private_fields_of(cls))
    fields = tuple(sorted((field.name, _mark_of(field)) for field in every))
    origin = origins.of_instances(cls)._replace(fields=fields)
    return Kind(origin, origin.label, reader.read, {name: mark for name, mark in fields if mark}), reader.is_cheap


def _mark_of(field: Field) -> bytes:
    """The `default_mark` of a field's default, or nothing if it has no constant one."""
    try:
        return default_mark(tokens_of([field.default()])[0][0]) if field.has_default else b""
    except RecursionError:
        raise
    except Exception:  # No value that can be an argument equals this default.
        return b""
