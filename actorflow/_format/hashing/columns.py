"""Hashing many values a column at a time, which keeps the loops in C.

A list of records becomes one column for each field, and each column one buffer. A shared value is then unfolded for
each place that holds it, so the work is capped, and what lies beyond is hashed singly and remembered. No decision here
may depend on which objects are shared, nor on fields that hold their defaults.
"""

from __future__ import annotations

import marshal
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain, repeat
from operator import countOf, is_, itemgetter
from typing import Any, NamedTuple, Protocol

from blake3 import blake3

from actorflow._format.hashing.digests import default_mark, digest_of_texts
from actorflow._format.hashing.origins import Origin
from actorflow._format.hashing.tokens import NUMBERS, VERSION, Defaults, Label, Token

Column = Sequence[Any]
SORTABLE: tuple[set[type], ...] = ({str}, {int}, set())
BUILT_IN = NUMBERS | {str, bytes, list, tuple, dict, set, frozenset, Origin}
_CELLS_PER_ITEM = 256
_DEEPEST = 24
_FEW = 4
_WIDEST_ROW = 32


class Kind(NamedTuple):
    """How the instances of one class are hashed."""

    origin: Origin
    label: Label
    read: Callable[[Any], Any]
    defaults: Defaults


class _Hasher(Protocol):
    def token(self, value: Any) -> Token: ...
    def kind(self, cls: type) -> Kind: ...


def digest_of_many(items: Column, hasher: _Hasher) -> bytes:
    """Hash a long sequence a column at a time."""
    columns = _Columns(hasher, _CELLS_PER_ITEM * len(items))
    columns.add(items, 0)
    return columns.hash.digest()


class _Columns:
    """Feeds columns to one hash, until a budget of cells is spent and the rest go singly."""

    def __init__(self, hasher: _Hasher, cells: int) -> None:
        self.hash, self._hasher, self._cells_left = blake3(), hasher, cells

    def _write(self, *plain: Any) -> None:
        self.hash.update(marshal.dumps(plain, VERSION))

    def add(self, items: Column, depth: int) -> None:
        """Hash one column, in the fastest way that its items' types allow."""
        self._cells_left -= len(items)
        types = set(map(type, items))
        if types <= NUMBERS:
            self._write("numbers", items)
        elif types in ({str}, {bytes}) and (digest := digest_of_texts(items)):
            self._write("texts", digest)
        elif len(items) < _FEW or depth > _DEEPEST or self._cells_left < 0:
            self._add_singly(items)
        elif len(types) == 1 or len(set((keys := self._keys_of(types)).values())) == 1:
            self._add_alike(items, depth + 1)
        else:
            for group in self._grouped(items, map(keys.__getitem__, map(type, items))):
                self.add(group, depth)

    def _keys_of(self, types: set[type]) -> dict[type, Hashable]:
        """By type, the key to group its items under. That is not a user's class itself, which may have two copies."""
        return {cls: cls if cls in BUILT_IN else self._hasher.kind(cls).origin for cls in types}

    def _grouped(self, items: Column, keys: Iterable[Hashable]) -> Iterable[Column]:
        """Split items by their keys, and hash which group each is in."""
        numbers: dict[Hashable, int] = defaultdict(lambda: len(numbers))
        places = list(map(numbers.__getitem__, keys))
        groups: list[list[Any]] = [[] for _ in numbers]
        for place, item in zip(places, items, strict=True):
            groups[place].append(item)
        self._write("groups", places)
        return groups

    def _add_singly(self, items: Column) -> None:
        self._write("tokens", list(map(self._hasher.token, items)))

    def _add_alike(self, items: Column, depth: int) -> None:
        cls = type(items[0])
        if cls not in BUILT_IN:
            self._add_objects(items, depth, self._hasher.kind(cls))
        elif cls is list or cls is tuple:
            self._add_sequences(items, depth)
        elif cls is dict and sum(map(len, items)) <= self._cells_left:
            self._add_dicts(items, depth)
        else:
            self._add_singly(items)

    def _add_sequences(self, items: Column, depth: int) -> None:
        if sum(widths := list(map(len, items))) > self._cells_left:
            return self._add_singly(items)
        self._write(type(items[0]).__name__, widths)
        cells, width = list(chain.from_iterable(items)), widths[0]
        if 1 < width <= _WIDEST_ROW and widths.count(width) == len(widths):
            for start in range(width):
                self.add(cells[start::width], depth)
        else:
            self.add(cells, depth)
        return None

    def _add_dicts(self, items: Column, depth: int) -> None:
        if set(map(type, chain.from_iterable(items))) not in SORTABLE:
            self._add_singly(items)
        elif len(items[0]) <= len(items) and (columns := _columns_of(items)) is not None:
            self._add_fields(columns, depth, {})
        else:
            keys = list(map(sorted, items))
            self._write("dicts", list(map(len, keys)))
            self.add(list(chain.from_iterable(keys)), depth)
            self.add([item[key] for item, its_keys in zip(items, keys, strict=True) for key in its_keys], depth)

    def _add_objects(self, items: Column, depth: int, kind: Kind) -> None:
        contents = list(map(kind.read, items))
        self._write("objects", kind.label)
        if dict not in (types := set(map(type, contents))):
            self.add(contents, depth)
        elif types != {dict} or sum(map(len, contents)) - len(kind.defaults) * len(items) > self._cells_left:
            self._add_singly(items)
        elif (columns := _columns_of(contents)) is not None:
            self._add_fields(columns, depth, kind.defaults)
        else:
            for group in self._grouped(contents, map(frozenset, contents)):
                if (columns := _columns_of(group)) is None:
                    self._add_singly(group)
                else:
                    self._add_fields(columns, depth, kind.defaults)

    def _add_fields(self, columns: dict[str, Column], depth: int, defaults: Defaults) -> None:
        kept = [name for name in columns if name not in defaults or not self._all_are(defaults[name], columns[name])]
        self._write("fields", kept)
        for name in kept:
            self.add(columns[name], depth)

    def _all_are(self, mark: bytes, items: Column) -> bool:
        """Whether every item is the default with this mark."""
        first, token = items[0], self._hasher.token
        if default_mark(token(first)) != mark:
            return False
        if all(map(is_, items, repeat(first))):
            return True
        is_flat = type(first) in BUILT_IN and (not first or type(first) in NUMBERS or type(first) is str)
        if is_flat and set(map(type, items)) == {type(first)} and countOf(items, first) == len(items):
            return True
        return all(default_mark(token(item)) == mark for item in items)


def _columns_of(records: Column) -> dict[str, Column] | None:
    """By name, or None unless all the dicts have the same names."""
    if set(map(type, records[0])) - {str} or len(set(map(len, records))) > 1:
        return None
    try:
        return {name: list(map(itemgetter(name), records)) for name in sorted(records[0])}
    except KeyError:
        return None
