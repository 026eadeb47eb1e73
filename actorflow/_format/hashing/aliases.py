"""The names that enum members may have had when they were hashed: a renamed one keeps its old name as an alias."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Iterator
from typing import Any

Rename = Callable[[Any, str], str]  # Given an enum and a member's name, the name to hash.
_MOST_TRIED = 64


def renaming(cls: type, read: Callable[[Any], Any], rename: Rename) -> Callable[[Any], Any]:
    """The reader of a class's instances, with other names if they are members."""
    if issubclass(cls, enum.Flag):
        return lambda value: sorted(rename(cls, name) for name in read(value))
    return (lambda value: rename(cls, read(value))) if issubclass(cls, enum.Enum) else read


def former_names(walk: Callable[[Rename], object]) -> Iterator[Rename]:
    """Each way of giving aliases to the members that `walk` meets, those that change the fewest first."""
    met: dict[tuple[Any, str], str] = {}
    walk(lambda cls, name: met.setdefault((cls, name), name))
    aliases = [
        ((cls, name), alias)
        for cls, name in met
        for alias, member in cls.__members__.items()
        if member._name_ == name != alias
    ]
    choices = (chosen for count in range(len(aliases)) for chosen in itertools.combinations(aliases, count + 1))
    return (_giving(dict(chosen)) for chosen in itertools.islice(choices, _MOST_TRIED))


def _giving(aliases: dict[tuple[Any, str], str]) -> Rename:
    return lambda cls, name: aliases.get((cls, name), name)
