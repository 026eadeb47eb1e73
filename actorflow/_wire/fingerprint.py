"""A hash of a whole value that is the same in every process.

Pickle's bytes will not do: they depend on which strings are shared, and on the order of sets.
"""

from __future__ import annotations

import copyreg
import marshal
import pickle
import sys
from collections import OrderedDict
from hashlib import blake2b
from types import CodeType, FunctionType, ModuleType
from typing import Any

from actorflow._wire.naming import Definition

_SCALARS = frozenset({str, int, float, bool, bytes, complex, type(None)})
_STANDARD = sys.stdlib_module_names - {"__main__"}
_SORTABLE = ({str}, {int})
# Version 2 of marshal's format has no back-references, so equal values give equal bytes.
_FORMAT = 2


def fingerprint(value: object) -> bytes:
    if type(value) is tuple and _SCALARS.issuperset(map(type, value)):  # Most arguments are.
        return blake2b(marshal.dumps(value, _FORMAT), digest_size=16).digest()
    return blake2b(b"*" + _spell(value, {}, []), digest_size=16).digest()


def _spell(value: Any, done: dict[int, tuple[object, bytes]], path: list[int]) -> bytes:
    kind = type(value)
    if kind in _SCALARS or ((kind is tuple or kind is list) and _SCALARS.issuperset(map(type, value))):
        return _brief(marshal.dumps(value, _FORMAT))
    if kind is dict and set(map(type, value)) in _SORTABLE and _SCALARS.issuperset(map(type, value.values())):
        return _brief(b"d" + marshal.dumps(sorted(value.items()), _FORMAT))
    if known := done.get(id(value)):
        return known[1]
    if id(value) in path:
        return b"^%d;" % (len(path) - path.index(id(value)))
    path.append(id(value))
    if kind is dict:
        label, parts = b"d", sorted([_spell(key, done, path) + _spell(item, done, path) for key, item in value.items()])
    elif isinstance(value, set | frozenset):
        label, parts = b"s", sorted([_spell(item, done, path) for item in value])
        if kind is not set and kind is not frozenset:
            parts.append(_spell((kind, value.__getstate__()), done, path))
    else:
        label, parts = (b"l" if kind is list else b"t" if kind is tuple else b"o"), []
        for item in value if kind is list or kind is tuple else _state_of(value):
            parts.append(_spell(item, done, path))
    path.pop()
    spelling = _brief(b"%b%d:%b" % (label, len(parts), b"".join(parts)))
    done[id(value)] = value, spelling  # Holding the value keeps its id from being used again.
    return spelling


def _brief(spelling: bytes | memoryview) -> bytes:
    return bytes(spelling) if len(spelling) < 128 else b"#" + blake2b(spelling, digest_size=32).digest()


def _named(value: Any, name: str) -> tuple[str, ...]:
    """A module that could be a script is left out: one file is `__main__` when run and `app` when imported."""
    module = getattr(value, "__module__", None) or ""
    package = module.partition(".")[0]
    return ("named", package.lstrip("_"), name) if "." in module or module in _STANDARD else ("named", name)


def _state_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, type | Definition):
        return _named(value, value.__qualname__)
    if isinstance(value, FunctionType):
        if "<" not in value.__qualname__:
            return _named(value, value.__qualname__)
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__qualname__, value.__code__, value.__defaults__, value.__kwdefaults__, cells
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, ModuleType):
        return "module", value.__name__
    if isinstance(value, pickle.PickleBuffer | memoryview | bytearray):
        view = memoryview(value)
        data = pickle.PickleBuffer(view).raw() if view.contiguous else view.tobytes()
        return "buffer", view.format, view.shape, _brief(data)
    if (own := getattr(type(value), "_fingerprint", None)) is not None:
        return type(value).__name__, own(value)
    reducer = copyreg.dispatch_table.get(type(value)) or _cloud_reducer(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(5)
    if isinstance(reduced, str):
        return _named(value, reduced)
    make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    entries = pairs and (list(pairs) if isinstance(value, OrderedDict) else dict(pairs))
    return getattr(make, "__qualname__", make), arguments, state, items and list(items), entries


def _cloud_reducer(kind: type) -> Any:
    import cloudpickle

    return cloudpickle.Pickler.dispatch_table.maps[0].get(kind)
