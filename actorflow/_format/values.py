"""Turning values into bytes and back.

A class or decorated function from a script is written as its address with a by-value copy beside it. The reader
prefers its own definition at that address, so `isinstance` works on what comes back, even in a later run.
"""

from __future__ import annotations

import builtins
import copyreg
import enum
import functools
import importlib
import marshal
import operator
import os
import pickle
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import cloudpickle

from actorflow._format import class_copies, errors, layouts, names, stored
from actorflow._format.by_name import generic_parts, goes_by_name, has_copies, is_importable
from actorflow._format.introspection import globals_used, parts_of
from actorflow._format.naming import PYTHON, Address, Definition, find, find_here, origin_of, require_python
from actorflow._format.secrets import MissingSecretError

# Below this, copying a buffer through a socket is cheaper than mapping it.
LARGE = 256 * 1024
_MISSING = object()

Namespace = dict[Address, Any]
# Definitions that the value being loaded should use in place of the copies it carries.
preferred: ContextVar[Namespace | None] = ContextVar("actorflow_preferred", default=None)
_collected: ContextVar[Namespace | None] = ContextVar("actorflow_collected", default=None)


class Shared:
    """Something that travels by id, so that whoever sends it must keep it alive."""

    __slots__ = ()

    def _by_id(self) -> tuple[Any, ...]:
        raise NotImplementedError


class Pickled(NamedTuple):
    """A pickle that is large, or needs more than its own bytes. Chunks and buffers may still be the caller's memory."""

    chunks: list[memoryview]
    buffers: list[memoryview]
    shared: list[Any]

    def is_large(self) -> bool:
        return bool(self.buffers) or sum(map(len, self.chunks)) >= LARGE

    def data(self) -> bytes:
        return b"".join(self.chunks)


class Snapshot:
    """A by-value copy of some code, which knows when a global that the code uses has been rebound."""

    def __init__(self, code: object) -> None:
        pickler = Pickler(self)
        self._watched: dict[tuple[int, str], tuple[dict[str, Any], str, object]] = {}
        pickler.dump(code)
        self.data = stored.mark_copy(b"".join(pickler.chunks))
        self.shared = pickler.shared

    def watch(self, function: FunctionType) -> None:
        """Remember the present values of the globals that a function uses."""
        scope = function.__globals__
        for name in globals_used(function.__code__):
            if name in scope or not hasattr(builtins, name):
                self._watched[id(scope), name] = (scope, name, scope.get(name, _MISSING))

    def is_stale(self) -> bool:
        """Whether any of those globals has been rebound."""
        for scope, name, value in self._watched.values():  # noqa: SIM110 - runs for every call; any() is slower
            if scope.get(name, _MISSING) is not value:
                return True
        return False


_class_snapshots: weakref.WeakKeyDictionary[type, Snapshot] = weakref.WeakKeyDictionary()
# Classes that came by value, with their addresses, and those that this process defined and sent.
_copied_classes: weakref.WeakKeyDictionary[type, Address | None] = weakref.WeakKeyDictionary()
_own_classes: weakref.WeakSet[type] = weakref.WeakSet()


def _snapshot_of(code: type | Definition) -> Snapshot:
    """The cached copy of a class or definition, taken again if it is stale."""
    snapshot = _class_snapshots.get(code) if isinstance(code, type) else code._snapshot
    if snapshot is None or snapshot.is_stale():
        snapshot = Snapshot(code)
        if isinstance(code, type):
            _class_snapshots[code] = snapshot
        else:
            code._snapshot = snapshot
    return snapshot


def _class_address(cls: type) -> Address | None:
    """Where a class of a script was defined, or None if it cannot be found there by its name."""
    if cls in _copied_classes:
        return _copied_classes[cls]
    _own_classes.add(cls)
    return (origin_of("__main__"), cls.__qualname__) if find("__main__", cls.__qualname__) is cls else None


class _Chunks(list[bytes]):
    write = list.append


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, with actorflow's rules for refs, errors, users' classes and the code of scripts.

    With a `snapshot`, it is making a by-value copy of code. With `inline`, large buffers stay inside the pickle.
    """

    def __init__(self, snapshot: Snapshot | None = None, *, inline: bool = False) -> None:
        self.snapshot = snapshot
        self.chunks = _Chunks()
        self.buffers: list[pickle.PickleBuffer] = []
        self.shared: list[Any] = []
        self.open_errors: set[int] = set()
        # cloudpickle's table is a ChainMap, whose misses cost more than pickling the object does.
        self.dispatch_table = copyreg.dispatch_table | cloudpickle.Pickler.dispatch_table.maps[0]
        if snapshot:  # As a global of some code it means the reader's own, and this one may hold secrets.
            self.dispatch_table[os._Environ] = _reduce_environ
        self.registered = len(copyreg.dispatch_table)
        set_aside = None if snapshot or inline else functools.partial(_set_aside, self.buffers)
        super().__init__(self.chunks, 5, buffer_callback=set_aside)

    dump = pickle.Pickler.dump

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if (reduce := _reducer_for(kind)) is None:
            return NotImplemented
        if reduce is not _OURS:
            # A class that is being copied cannot have changed, and is not yet whole when its instances are loaded.
            if kind in self.dispatch_table or (self.snapshot and not goes_by_name(kind)):
                return NotImplemented
            return reduce(value)
        if isinstance(value, Shared):
            self.shared.append(value)
            return value._by_id()
        if isinstance(value, BaseException):
            return errors.reduce(value, self.open_errors, self.dump_error)
        if isinstance(value, CodeType):
            return _load_bytecode, (PYTHON, _bytecode(value))
        if isinstance(value, Definition):
            return self.reduce_definition(value)
        if isinstance(value, type) and (parts := generic_parts(value)) and not (self.snapshot and has_copies(parts)):
            return operator.getitem, parts
        named = find(value.__module__ or "", value.__qualname__)
        if is_importable(value.__module__ or ""):
            if named is value:
                return _by_stable_name(value) or NotImplemented
            if isinstance(named, Definition) and named.__wrapped__ is value:
                return getattr, (named, "__wrapped__")
        if isinstance(value, type):
            return self.reduce_class(value)
        reduced = super().reducer_override(value)
        if self.snapshot and reduced is not NotImplemented:
            self.snapshot.watch(value)
        return reduced

    def dump_error(self, recipe: object) -> bytes:
        """Pickle one part of an exception's chain by itself, sharing this pickler's list of refs."""
        inner = Pickler(self.snapshot, inline=True)
        inner.shared, inner.open_errors = self.shared, self.open_errors
        inner.dump(recipe)
        return b"".join(inner.chunks)

    def reduce_definition(self, value: Definition) -> Any:
        """Reduce a decorated function or class: to its name if that can be imported, and otherwise to a copy."""
        named = find(value.__module__, value.__qualname__) is value
        if named and is_importable(value.__module__):
            return _by_stable_name(value) or (_import, (value.__module__, value.__qualname__))
        address = value._address if named or value._copied else None
        if self.snapshot:
            return object.__new__, (type(value),), (value.__getstate__(), address), None, None, _fill_definition
        return self.reduce_to_copy(value, address)

    def reduce_class(self, cls: type) -> Any:
        """Reduce a class that the reader may not be able to import."""
        if not self.snapshot and cls in _class_snapshots:
            return self.reduce_to_copy(cls, _class_address(cls))
        reduced = super().reducer_override(cls)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        if not self.snapshot:
            return self.reduce_to_copy(cls, _class_address(cls))
        make, arguments, state, _, _, fill = reduced
        if isinstance(cls, enum.EnumType):
            arguments, fill, state = class_copies.whole_enum(cls, arguments, fill, state)
        return make, arguments, (fill, state, cls.__qualname__, _class_address(cls)), None, None, _fill_class

    def reduce_to_copy(self, code: Any, address: Address | None) -> Any:
        """Reduce code to its address, with a snapshot for a reader that has nothing there."""
        snapshot = _snapshot_of(code)
        self.shared += snapshot.shared
        return _load_copy, (address, PYTHON, snapshot.data)


_OURS: Any = object()


@functools.lru_cache(maxsize=1024)
def _reducer_for(kind: type) -> layouts.Reducer | None:
    """How to pickle a type's instances: `_OURS` if `Pickler` has a rule of its own, None if pickle's will do."""
    if str(kind.__module__).startswith("multidict.") and kind.__name__.endswith("Proxy"):  # An aiohttp error's headers.
        return lambda proxy: (kind, (proxy.copy(),))
    is_ours = issubclass(kind, (Shared, BaseException, CodeType, Definition, type, FunctionType))
    return _OURS if is_ours else layouts.reducer_for(kind)


def _by_stable_name(code: Any) -> Any:
    """The reduction of one of actorflow's own classes or functions to its stable name, if it has one."""
    name = code.__module__.startswith("actorflow.") and names.name_of(code.__module__, code.__qualname__)
    return name and (stored.own, (name,))


def _set_aside(buffers: list[pickle.PickleBuffer], buffer: pickle.PickleBuffer) -> bool:
    """Collect a large buffer, so that it is not copied into the pickle. True for one that is to stay in it."""
    if buffer.raw().nbytes < LARGE:
        return True
    buffers.append(buffer)
    return False


def _reduce_environ(value: object) -> Any:
    return _import, ("os", "environ" if value is os.environ else "environb")


def _import(module: str, qualname: str) -> Any:
    return functools.reduce(getattr, qualname.split("."), importlib.import_module(module))


def _bytecode(code: CodeType) -> bytes:
    """Marshal code, in version 2 if possible: that gives equal bytes for equal code, but lacks 3.14's slices."""
    try:
        return marshal.dumps(code, 2)
    except ValueError:
        return marshal.dumps(code)


def _load_bytecode(python: str, data: bytes) -> Any:
    require_python(python, "this code")
    return marshal.loads(data)


def _collect(address: Address | None, code: object) -> None:
    if address and (namespace := _collected.get()) is not None:
        namespace[address] = code


def _fill_definition(value: Definition, state: tuple[dict[str, Any], Address | None]) -> None:
    """Give a copied definition its attributes. Pickles name this function."""
    attributes, address = state
    vars(value).update(attributes, _copied=address is not None)
    _collect(address, value)


def _fill_class(cls: type, state: tuple[Any, Any, str, Address | None]) -> None:
    """Give a copied class its attributes. Pickles name this function."""
    fill, attributes, qualname, address = state
    # cloudpickle finds the live class again when a copy comes back. Filling it would replace its methods.
    if cls not in _own_classes:
        fill(cls, attributes)
        class_copies.restore_sentinels(cls)
        cls.__qualname__ = qualname  # cloudpickle drops it, and fingerprints go by it.
        _copied_classes[cls] = address
    _collect(address, cls)


def _load_copy(address: Address | None, python: str, data: bytes) -> Any:
    """This process's own definition at an address, or else the copy in `data`. Pickles name this function."""
    if address:
        namespace = preferred.get()
        found = (namespace and namespace.get(address)) or find_here(address) or _find_moved(address)
        if found:
            return found
        require_python(python, f"{address[1]} from {address[0]}")
    if why := stored.missing_secret.get():
        raise MissingSecretError(why)
    return _load_once(data)


def _find_moved(address: Address) -> Any:
    """Find the same definition in a script of the same file name, which has taken the place of that one.

    The preferred code may be such a script, as when a run was moved to it. This process's own script counts only if the
    original is gone.
    """
    origin, qualname = address
    if os.sep not in origin:
        return None
    file = os.sep + os.path.basename(origin)
    for (other, name), code in (preferred.get() or {}).items():
        if name == qualname and other.endswith(file):
            return code
    return find("__main__", qualname) if origin_of("__main__").endswith(file) and not os.path.exists(origin) else None


_load_once = functools.lru_cache(maxsize=256)(pickle.loads)


def load_snapshot(data: bytes) -> tuple[Any, Namespace]:
    """The code in a snapshot, and everything in it that has an address."""
    namespace: Namespace = {}
    token = _collected.set(namespace)
    try:
        return pickle.loads(data), namespace
    finally:
        _collected.reset(token)


# Making a pickler costs more than pickling a small value.
_idle: list[Pickler] = []


def dumps(value: object) -> bytes | Pickled:
    """Pickle a value: as plain bytes, unless it is large or holds refs."""
    try:
        pickler = _idle.pop()
        if pickler.registered != len(copyreg.dispatch_table):
            pickler = Pickler()
    except IndexError:
        pickler = Pickler()
    pickler.dump(value)
    if pickler.shared or pickler.buffers or len(pickler.chunks) > 1:
        chunks = [pickle.PickleBuffer(chunk).raw() for chunk in pickler.chunks]
        pickled = Pickled(chunks, [buffer.raw() for buffer in pickler.buffers], pickler.shared)
        return pickled if pickled.shared or pickled.is_large() else pickled.data()
    data = pickler.chunks[0]
    if len(data) < 16384 and not pickler.globals_ref:  # Clearing a memo that once grew large stays slow.
        pickler.chunks.clear()
        pickler.clear_memo()
        _idle.append(pickler)
    return data


def explain(error: Exception, parts: Sequence[tuple[str, object]]) -> str:
    """Say which of the labelled `parts` cannot be pickled, down to the attribute or item at fault."""
    if isinstance(error, RecursionError):
        return f"it is nested too deeply for Python's recursion limit of {sys.getrecursionlimit()}"
    path, seen = "", set[int]()
    while culprit := next(((name, part) for name, part in parts if id(part) not in seen and _fails(part)), None):
        label, value = culprit
        path += label
        seen.add(id(value))
        parts = parts_of(value)
    return f"{path} is at fault: {error}" if path else str(error)


def _fails(value: object) -> bool:
    with suppress(Exception):
        Pickler(inline=True).dump(value)
        return False
    return True
