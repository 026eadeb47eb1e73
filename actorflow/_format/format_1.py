"""Reading format 1: bare pickles, which name actorflow's code by the modules that it had then."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from actorflow._format import layouts, names

Nest = Callable[[bytes], bytes]  # Makes a pickle of format 1 into one that `pickle.loads` can read.


def stable_name(module: str, qualname: str) -> str | None:
    """The stable name of what format 1 named by this module. Each area of the stable names was then a package."""
    package, _, rest = module.partition(".")
    if package != "actorflow":
        return None
    area = rest.partition(".")[0].lstrip("_")
    name = f"{'format' if area == 'wire' or qualname == 'thaw' else area}.{qualname}"
    return name if ".".join(name.split(".")[:2]) in names.PLACES else None


def load(data: bytes, buffers: Sequence[bytes], nest: Nest) -> Any:
    """Load a pickle of format 1: in C if it is plain data, and otherwise in Python."""
    with suppress(_NotPlain):
        return _PlainReader(io.BytesIO(data), buffers=buffers).load()
    return _Reader(data, buffers, nest).load()


class _NotPlain(Exception):
    """The pickle names a class or function."""


class _PlainReader(pickle.Unpickler):
    """Reads plain data, at the speed of C."""

    def find_class(self, module: str, name: str) -> Any:
        raise _NotPlain


class _Reader(pickle._Unpickler):
    """Reads any pickle of format 1. It extends the unpickler in Python, which alone shows how each object is built."""

    stack: list[Any]

    def __init__(self, data: bytes, buffers: Sequence[bytes], nest: Nest) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self._nest = nest
        self._ours: dict[int, str] = {}  # The stable names of what was found, by id.
        self._found: set[int] = set()  # Any other class is being copied from this pickle, and so has not changed.

    def find_class(self, module: str, name: str) -> Any:
        if stable := stable_name(module, name):
            self._ours[id(found := names.resolve(stable))] = stable
        else:
            found = super().find_class(module, name)
        self._found.add(id(found))
        return found

    def _reduce(self) -> None:
        args, function = self.stack.pop(), self.stack.pop()
        name = self._ours.get(id(function))
        self.stack.append(made := self._call_ours(name, function, args) if name else function(*args))
        if name == "format._load_copy":
            self._found.add(id(made))

    def _call_ours(self, name: str, function: Any, args: tuple[Any, ...]) -> Any:
        """Call one of our functions that the pickle names, converting arguments that are pickles or name a module."""
        nest = self._nest
        match name, args:
            case "format.thaw", _:
                return function(*args, lambda data, buffers: load(data, buffers, nest))
            case "format._revive", (data, kind, message, frames, links):
                return function(data and nest(data), kind, message, frames, links and nest(links))
            case "format._load_copy", (address, python, data):
                return function(address, python, nest(data))
            case "core.ActorHandle", (token, interface, *others):
                return function(token, interface and nest(interface), *others)
            case "format._fill_definition", (_, ({"_interfaces": interfaces}, _)):
                interfaces.clear()  # An actor class pickles them again.
            case "format._import", (module, qualname) if stable := stable_name(module, qualname):
                return names.resolve(stable)
        return function(*args)

    def _new_object(self) -> None:
        args, cls = self.stack.pop(), self.stack.pop()
        if id(cls) in self._found:
            args = layouts.unnamed_arguments(cls, args, appended=id(cls) in self._ours)
        self.stack.append(cls.__new__(cls, *args))

    def _build(self) -> None:
        instance, state = self.stack[-2:]
        if id(type(instance)) in self._found and layouts.fill_unnamed(instance, state):
            self.stack.pop()
        else:
            pickle._Unpickler.dispatch[pickle.BUILD[0]](self)  # type: ignore[arg-type]

    dispatch = pickle._Unpickler.dispatch | {  # type: ignore[assignment]
        pickle.REDUCE[0]: _reduce,
        pickle.NEWOBJ[0]: _new_object,
        pickle.BUILD[0]: _build,
    }
