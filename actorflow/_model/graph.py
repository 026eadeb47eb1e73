"""Graphs of calls that are not yet made."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

T_co = TypeVar("T_co", covariant=True)
_CONTAINERS = (list, tuple, dict)


class Bound(Generic[T_co]):
    """A function or class with its arguments, as `.bind` makes it."""

    def __init__(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.target, self.args, self.kwargs = target, args, kwargs

    def execute(self) -> Any:
        """Run the graph as ordinary tasks, with nothing recorded. Gives the ref (or handle) of this node."""
        results: list[Any] = []
        for target, args, kwargs in flatten(self):
            args, kwargs = fill((args, kwargs), results.__getitem__)
            results.append(target.remote(*args, **kwargs))
        return results[-1]

    def __await__(self) -> NoReturn:
        raise TypeError(f"{self!r} only describes a call; to make it, write .remote(...) in place of .bind(...)")

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (flatten(self),)  # Pickle would follow a long chain by recursion.

    def __repr__(self) -> str:
        return f"<{getattr(self.target, '__name__', self.target)}.bind(...)>"


class Slot(NamedTuple):
    """Stands for the result of an earlier entry of a flattened graph."""

    entry: int


Entry = tuple[Any, tuple[Any, ...], dict[str, Any]]


def within(value: Any, kind: type) -> Iterator[Any]:
    """The instances of `kind` in nested lists, tuples and dicts."""
    if isinstance(value, kind):
        yield value
    elif type(value) in _CONTAINERS:
        for item in value.values() if type(value) is dict else value:
            if type(item) in _CONTAINERS or isinstance(item, kind):
                yield from within(item, kind)


def replaced(value: Any, kind: type, by: Callable[[Any], Any]) -> Any:
    """A copy of nested lists, tuples and dicts, with `by(item)` in place of each instance of `kind`."""
    if isinstance(value, kind):
        return by(value)
    if type(value) is dict:
        return {key: replaced(item, kind, by) for key, item in value.items()}
    if type(value) in _CONTAINERS and next(within(value, kind), None) is not None:
        return type(value)([replaced(item, kind, by) for item in value])
    return value


def fill(value: Any, result_of: Callable[[int], Any]) -> Any:
    """Replace each `Slot` by the result of its entry."""
    return replaced(value, Slot, lambda slot: result_of(slot.entry))


def flatten(root: Bound[Any]) -> list[Entry]:
    """List each node once, after the nodes that it uses. The root is last."""
    entries: list[Entry] = []
    places: dict[Bound[Any], int] = {}
    stack = [(root, within((root.args, root.kwargs), Bound))]
    while stack:
        node, inputs = stack[-1]
        if (needed := next((item for item in inputs if item not in places), None)) is not None:
            stack.append((needed, within((needed.args, needed.kwargs), Bound)))
            continue
        stack.pop()
        args, kwargs = replaced((node.args, node.kwargs), Bound, lambda item: Slot(places[item]))
        places[node] = len(entries)
        entries.append((node.target, args, kwargs))
    return entries


def _rebuild(entries: list[Entry]) -> Bound[Any]:
    nodes: list[Bound[Any]] = []
    for target, args, kwargs in entries:
        nodes.append(Bound(target, *fill((args, kwargs), nodes.__getitem__)))
    return nodes[-1]
