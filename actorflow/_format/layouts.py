"""Pickling users' classes by the names of their fields and members, so that an edit cannot change a stored value.

A pickle holds the names of a class's fields once. Loading compares them with the class as it now is, also once, and
gives the function that then builds each instance.
"""

from __future__ import annotations

import copyreg
import dataclasses
import enum
import functools
import inspect
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from types import MemberDescriptorType
from typing import Any

from actorflow._format import gained
from actorflow._format.fields import Field, fields_of, private_fields_of
from actorflow.exceptions import SerializationError

Reducer = Callable[[Any], Any]
State = dict[str, Any]
Fill = Callable[[Any, State], object]
_new = copyreg.__newobj__  # type: ignore[attr-defined]
# The methods that dataclasses and attrs write for a class with slots.
_GENERATED = ("_dataclass_getstate", "_dataclass_setstate", "slots_getstate", "slots_setstate")
_HEAP_TYPE = 1 << 9
_RESTORE = "Restore the class as it was until no stored value uses it"


class ClassChangedError(SerializationError):
    """A stored value does not fit its class, which has been edited."""


def _changed(cls: type, how: str, advice: str = _RESTORE) -> ClassChangedError:
    return ClassChangedError(f"{cls.__module__}.{cls.__qualname__} {how}. {advice}")


class _Builder:
    """Stands in a pickle for what `find(*args)` gives when it is loaded. Pickle writes it once for all instances."""

    def __init__(self, find: Callable[..., Callable[..., Any]], *args: object) -> None:
        self._find, self._args = find, args

    def __call__(self, *args: object) -> Any:  # Pickle insists on a callable.
        return self._find(*self._args)(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._find, self._args


def _has_own(cls: type, *methods: str) -> bool:
    """Whether the class has one of these methods from its author, rather than from Python or a library of records."""
    for name in methods:
        method = getattr(cls, name, None)
        if method is not None and method is not getattr(object, name, None):
            package = (getattr(method, "__module__", None) or "").partition(".")[0]
            written_as = getattr(getattr(method, "__code__", None), "co_name", None)
            if package not in ("pydantic", "collections", "enum") and written_as not in _GENERATED:
                return True
    return False


def _is_model(cls: type) -> bool:
    """Whether it is a pydantic model."""
    return hasattr(cls, "__pydantic_fields_set__") and hasattr(cls, "__private_attributes__")


def named_fields(cls: type) -> tuple[Field, ...] | None:
    """The fields of a class whose instances are stored by name."""
    hooks = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__")
    if (fields := fields_of(cls)) is None or _has_own(cls, *hooks):
        return None
    holds_more = any(not base.__flags__ & _HEAP_TYPE for base in cls.__mro__ if base not in (object, tuple))
    return None if holds_more or issubclass(cls, tuple) != hasattr(cls, "_make") else fields


def _slots_of(cls: type) -> list[str]:
    return copyreg._slotnames(cls)  # type: ignore[attr-defined, no-any-return]


def _is_computed(cls: type, name: str) -> bool:
    """Whether a descriptor manages the attribute, as for a column of an ORM."""
    found = inspect.getattr_static(cls, name, None)
    return hasattr(type(found), "__get__") and not isinstance(found, MemberDescriptorType)


def reducer_for(cls: type) -> Reducer | None:
    """How to pickle the instances of a class by name. None if pickle should do as it always does."""
    if issubclass(cls, enum.Enum):
        return None if _has_own(cls, "__reduce_ex__") else _reduce_member
    if (fields := named_fields(cls)) is None:
        return None
    names, args = tuple(field.name for field in fields), (cls,)
    if issubclass(cls, tuple):
        make = _Builder(tuple_maker, cls, names)
        return lambda value: (make, (tuple(value),), getattr(value, "__dict__", None) or None)
    private = tuple(vars(cls).get("__private_attributes__", ())) if _is_model(cls) else None
    fill, state_of = _Builder(filler, cls, names, private), _state_reader(cls, names)
    return lambda value: (_new, args, state_of(value), None, None, fill)


def _state_reader(cls: Any, names: Sequence[str]) -> Callable[[Any], State]:
    """The function that reads an instance's attributes into a dict."""
    if _is_model(cls):
        return cls.__getstate__  # type: ignore[no-any-return]
    slots = [name for name in _slots_of(cls) if name in names or cls.__getstate__ is object.__getstate__]
    # A field that `__init__` does not take is read from the class until it is set, and that default may be edited.
    unset = [name for name in _not_in_init(cls) if not _is_computed(cls, name)]
    if not (others := slots + unset) and cls.__dictoffset__:
        return vars

    def state_of(value: Any) -> State:
        state = dict(vars(value)) if cls.__dictoffset__ else {}
        if state and slots:  # A copy of such a class keeps even this slot in `__dict__`.
            state.pop("_attrs_cached_hash", None)
        for name in others:
            try:  # noqa: SIM105 - runs for each field of each instance
                state[name] = getattr(value, name)
            except AttributeError:
                pass
        return state

    return state_of


def _not_in_init(cls: Any) -> list[str]:
    """The fields that the generated `__init__` does not take."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else getattr(cls, "__attrs_attrs__", ())
    return [field.name for field in fields if not field.init]


def _reduce_member(value: Any) -> Any:
    """Reduce an enum member to its name. A plain value is stored too, only to be shown where the class is missing."""
    cls = type(value)
    shown = value._value_ if type(value._value_) in (str, int, float, bool) else None
    is_named = cls.__members__.get(value._name_) is value
    if isinstance(value, enum.Flag):
        bits = [bit for bit in cls if bit._value_ & value._value_]
        rest = value._value_ & ~sum(bit._value_ for bit in bits)
        if not (rest and is_named):
            return flags, (cls, tuple(bit._name_ for bit in bits), shown, rest)
    return (member, (cls, value._name_, shown)) if is_named else NotImplemented


def member(cls: Any, name: str, shown: object = None) -> Any:
    """Load an enum member by its name. Pickles name this function."""
    try:
        return cls.__members__[name]
    except (AttributeError, KeyError):
        advice = "Keep the old name as a member or an alias until no stored value uses it"
        raise _changed(cls, f"no longer has the member {name}", advice) from None


def flags(cls: Any, names: Iterable[str], shown: object, unnamed: int) -> Any:
    """Load a combination of flags by its members' names. Pickles name this function."""
    return cls(functools.reduce(operator.or_, (member(cls, name)._value_ for name in names), unnamed))


def _added(cls: type, fields: Sequence[Field], stored: Collection[str]) -> list[Field]:
    """The fields that the class has gained. Refuses a class that has lost one."""
    names = {field.name for field in fields}
    added = [field for field in fields if field.name not in stored]
    if gone := [name for name in stored if name not in names]:
        new = f", and has gained {', '.join(field.name for field in added)}" if added else ""
        raise _changed(cls, f"no longer has the stored field {', '.join(gone)}{new}")
    return added


def _with_defaults(cls: type, state: State, added: Iterable[Field]) -> State:
    """A copy of the state, with the defaults of the fields that were added since it was stored."""
    state = dict(state)
    for field in added:
        if field.name not in state:
            if not field.has_default:
                advice = "Give the field a constant or an empty container as its default"
                raise _changed(cls, f"has gained the field {field.name}, which the stored value lacks", advice)
            state[field.name] = field.default()
    return state


def tuple_maker(cls: Any, stored: tuple[str, ...]) -> Callable[[tuple[Any, ...]], Any]:
    """The function that makes a named tuple of the values of the `stored` fields."""
    return _tuple_maker(cls, stored)


def filler(cls: Any, stored: tuple[str, ...], private: tuple[str, ...] | None) -> Fill:
    """The function that gives a new instance its stored state. Only a pydantic model has `private` attributes."""
    return _filler(cls, stored, private)


# The caches are apart from the two functions above, since only a plain function is pickled by its stable name.
@functools.lru_cache(maxsize=1024)
def _tuple_maker(cls: Any, stored: tuple[str, ...]) -> Callable[[tuple[Any, ...]], Any]:
    if not issubclass(cls, tuple) or (fields := fields_of(cls)) is None:
        raise _changed(cls, f"was a named tuple of {', '.join(stored)}, and is no longer one")
    make = functools.partial(tuple.__new__, cls)
    if stored == tuple(field.name for field in fields):
        return make
    added = _added(cls, fields, stored)

    def make_changed(values: tuple[Any, ...]) -> Any:
        state = _with_defaults(cls, dict(zip(stored, values, strict=True)), added)
        return make([state[field.name] for field in fields])

    return make_changed


@functools.lru_cache(maxsize=1024)
def _filler(cls: Any, stored: tuple[str, ...], private: tuple[str, ...] | None) -> Fill:
    was_model, is_model, fields = private is not None, _is_model(cls), fields_of(cls)
    if _has_own(cls, "__setstate__"):  # It was written since, to convert old values.
        return cls.__setstate__  # type: ignore[no-any-return]
    if issubclass(cls, tuple) or (fields is None and was_model):
        raise _changed(cls, f"was stored with the fields {', '.join(stored)}, and is now another kind of class")
    fill = _setter(cls)
    if fields is None:  # It has become a plain class, whose attributes nobody checks.
        return fill
    is_same = stored == tuple(field.name for field in fields) and was_model == is_model
    if is_same and not (is_model and cls.__private_attributes__.keys() - set(private or ())):
        return fill
    added = _added(cls, fields, stored)
    names = [field.name for field in added]
    names_of_private = [field.name for field in private_fields_of(cls)]

    def fill_changed(instance: Any, state: State) -> None:
        held = state.get("__pydantic_private__") if was_model else None
        lacked = names + [name for name in names_of_private if name not in (held or ())]
        gained.note(instance, [*lacked, "__pydantic_private__"] if is_model and held is None else lacked)
        if is_model:
            whole = state if was_model else {"__dict__": state, "__pydantic_fields_set__": set(stored)}
            fill(instance, _model_state(cls, whole, added))
        else:
            fill(instance, _with_defaults(cls, state["__dict__"] if was_model else state, added))

    return fill_changed


def _setter(cls: Any) -> Fill:
    """The function that writes a state into a new instance, bypassing `__setattr__`."""
    if _is_model(cls):
        return cls.__setstate__  # type: ignore[no-any-return]
    if not (slots := frozenset(_slots_of(cls))):
        return lambda instance, state: instance.__dict__.update(state)
    # The method that attrs writes goes by name, and resets a cached hash.
    reset = cls.__setstate__ if hasattr(cls, "__attrs_attrs__") and hasattr(cls, "__setstate__") else None
    assign, has_dict = object.__setattr__, cls.__dictoffset__

    def fill(instance: Any, state: State) -> None:
        if reset:
            reset(instance, {})
        for name, value in state.items():
            if name in slots:
                assign(instance, name, value)
            elif has_dict:
                vars(instance)[name] = value
            elif not hasattr(cls, name):  # Else it is what a property had cached.
                raise _changed(cls, f"has no slot for the stored attribute {name}")

    return fill


def _model_state(cls: Any, state: State, added: Sequence[Field]) -> State:
    """A pydantic model's stored state, fitted to the class as it now is."""
    extra = dict(state.get("__pydantic_extra__") or {})
    declared = {field.name: extra.pop(field.name) for field in added if field.name in extra}
    values = _with_defaults(cls, state["__dict__"] | declared, added)
    private = _with_defaults(cls, state.get("__pydantic_private__") or {}, private_fields_of(cls))
    return state | {
        "__dict__": {name: values[name] for name in cls.__pydantic_fields__ if name in values} | values,
        "__pydantic_extra__": extra if extra or cls.model_config.get("extra") == "allow" else None,
        "__pydantic_private__": private if cls.__private_attributes__ else private or None,
    }


def _by_position(cls: type, fields: Sequence[Field], values: Sequence[Any], appended: bool = False) -> State:
    """Name values that format 1 stored by position. A field added among others with defaults could be any of them."""
    names = [field.name for field in fields]
    is_clear = appended or not any(field.has_default for field in fields[: len(values)])
    if len(values) > len(names) or (len(values) < len(names) and not is_clear):
        raise _changed(cls, f"was stored as {len(values)} fields without names, and now has {', '.join(names)}")
    return _with_defaults(cls, dict(zip(names, values, strict=False)), fields)


def unnamed_arguments(cls: type, args: tuple[Any, ...], appended: bool) -> tuple[Any, ...]:
    """The arguments for `__new__`, given those of format 1. With `appended`, new fields are known to come last."""
    if issubclass(cls, tuple) and (fields := named_fields(cls)):
        return tuple(_by_position(cls, fields, args, appended).values())
    return args


def fill_unnamed(instance: Any, state: Any) -> bool:
    """Give an instance its state of format 1, which does not say what the fields were. False if it has no fields."""
    cls: Any = type(instance)
    if (fields := named_fields(cls)) is None or isinstance(instance, tuple):
        return False
    if isinstance(state, list):
        state = _by_position(cls, fields, state)
    elif isinstance(state, tuple):
        state = (state[0] or {}) | state[1]
    was_model = "__pydantic_fields_set__" in state
    values = state["__dict__"] if was_model else state
    names = [field.name for field in fields]
    optional = [name for name in names if _is_computed(cls, name)]
    optional += [field.name for field in fields if field.name in _not_in_init(cls) and not field.has_default]
    stored = [name for name in names if name in values or name in optional]
    if was_model or len(stored) < len(names):  # An attribute that is no field may then be a field that has gone.
        stored += [name for name in values if name not in names and name[0] != "_" and not hasattr(cls, name)]
    filler(cls, tuple(stored), () if was_model else None)(instance, state)
    return True
