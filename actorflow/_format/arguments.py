"""The fingerprint of a call's arguments, and how a later call's arguments differ from it.

It has three parts:
- Sixteen bytes that no safe edit changes. They leave out modules, and fields that hold their defaults.
- A count, and two bytes for each of the first arguments, by which to name the one that differs.
- A record for each class and function in the arguments, with what the sixteen bytes left out.

`import actorflow.workflow` loads this module, so BLAKE3 and the hasher are imported where they are first used.
"""

from __future__ import annotations

import functools
import io
from binascii import crc32, crc_hqx
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import zip_longest
from marshal import dumps
from typing import TYPE_CHECKING, Any, NamedTuple

from actorflow._format.hashing.tokens import LONG_TEXT, NUMBERS, SIZE, VERSION, Defaults, Token, utf8
from actorflow._format.modules import is_same

if TYPE_CHECKING:
    from actorflow._format.hashing.origins import Origin

_NAMED_ARGUMENTS = 32
_COUNTS = [bytes([count]) for count in range(_NAMED_ARGUMENTS + 1)]


@functools.cache
def _load_hasher() -> Callable[[Sequence[Any]], tuple[list[Token], Collection[Origin]]]:
    """Import `tokens_of` once. An import statement in each call would slow every step."""
    from actorflow._format.hashing.hasher import tokens_of

    return tokens_of


def fingerprint_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    """What to store with a call. The first 16 bytes identify its arguments, and the rest is for `difference`."""
    values = [*args, *map(kwargs.__getitem__, sorted(kwargs))] if kwargs else args
    for value in values:
        if not ((cls := type(value)) in NUMBERS or (cls is str and len(value) < LONG_TEXT)):
            tokens, met = _load_hasher()(values)
            return _digests(tokens, kwargs) + _records(met) if met else _digests(tokens, kwargs)
    return _digests(values, kwargs)  # Most arguments are their own tokens.


def _digests(tokens: Sequence[Any], keywords: Collection[str]) -> bytes:
    """The first two parts of a fingerprint. `tokens` has the positional arguments, then the keywords, sorted."""
    import blake3

    if keywords:
        tokens = [*tokens[: -len(keywords)], *zip(sorted(keywords), tokens[-len(keywords) :], strict=True)]
    short = b""
    for token in tokens[:_NAMED_ARGUMENTS]:
        short += crc_hqx(dumps(token, VERSION), 0).to_bytes(2)
    return blake3.blake3(dumps(tuple(tokens), VERSION)).digest(SIZE) + _COUNTS[len(short) // 2] + short


class _Record(NamedTuple):
    """What was stored of an `Origin`, under the checksum of its label."""

    module: str
    bytecode: bytes
    fields: dict[str, bytes]


def _checksum(name: str) -> bytes:
    return crc32(utf8(name)).to_bytes(4)


def _records(met: Collection[Origin]) -> bytes:
    return b"".join(sorted(map(_record, met)))


@functools.lru_cache(maxsize=1024)
def _record(origin: Origin) -> bytes:
    """What is stored of a class or function in the arguments, as `_read_records` reads it."""
    if not (origin.module or origin.bytecode or origin.fields):
        return b""
    fields = b"".join(_sized(utf8(name)) + _sized(mark) for name, mark in origin.fields)
    return _checksum(origin.label) + _sized(utf8(origin.module)) + _sized(origin.bytecode) + _sized(fields)


def _sized(data: bytes) -> bytes:
    """The data with its length in front."""
    return b"\xff" * (len(data) // 255) + bytes([len(data) % 255]) + data


def _read_sized(stream: io.BytesIO) -> bytes:
    size = 0
    while (part := stream.read(1)[0]) == 255:
        size += part
    return stream.read(size + part)


def _read_text(stream: io.BytesIO) -> str:
    return _read_sized(stream).decode("utf-8", "surrogatepass")


def _read_records(stream: io.BytesIO) -> Iterator[tuple[bytes, _Record]]:
    while label := stream.read(4):
        module, bytecode, data = _read_text(stream), _read_sized(stream), _read_sized(stream)
        stored, fields = io.BytesIO(data), {}
        while stored.tell() < len(data):
            name = _read_text(stored)
            fields[name] = _read_sized(stored)
        yield label, _Record(module, bytecode, fields)


def difference(recorded: bytes, args: tuple[Any, ...], kwargs: dict[str, Any], names: Sequence[str] = ()) -> str | None:
    """A phrase that says how these arguments differ from the recorded ones, or None if they are equal.

    `names` are those of the positional parameters. They are compared by hashing them as they would have been hashed
    then, with the defaults that their classes had, and under each alias of an enum member.
    """
    from actorflow._format.hashing.aliases import former_names
    from actorflow._format.hashing.hasher import tokens_of

    if len(recorded) <= SIZE:
        return "the arguments differ"
    end = SIZE + 1 + 2 * recorded[SIZE]
    digests, stored = recorded[:end], list(_read_records(io.BytesIO(recorded[end:])))
    records = dict(stored)
    values = [*args, *map(kwargs.__getitem__, sorted(kwargs))]
    as_then = functools.partial(tokens_of, values, functools.partial(_defaults_then, records))
    tokens, met = as_then()
    pairs = [(origin, records[label]) for origin in sorted(met) if (label := _checksum(origin.label)) in records]
    present = _digests(tokens, kwargs)
    if present == digests or any(_digests(as_then(way)[0], kwargs) == digests for way in former_names(as_then)):
        # Namesakes within the arguments have their modules and code in the digest.
        namesakes = {label for label, record in stored if record is not records[label]}
        others = (_other_code(origin, record) for origin, record in pairs if _checksum(origin.label) not in namesakes)
        return next(filter(None, others), None)
    if (fields := _changed_defaults(pairs)) and _digests(tokens_of(values)[0], kwargs) == digests:
        return f"the default of {' or '.join(fields)} has changed"
    positional = [f"the argument `{name}`" for name in names[: len(args)]]
    positional += [f"argument {place + 1}" for place in range(len(positional), len(args))]
    edits = filter(None, (_edit_of_class(*pair) for pair in pairs))
    return "; ".join([_other_argument(digests, present, positional, sorted(kwargs)), *edits])


def _defaults_then(records: dict[bytes, _Record], origin: Origin) -> Defaults:
    """A class's defaults as they were recorded. A field that was added since has its present default."""
    then = record.fields if (record := records.get(_checksum(origin.label))) else {}
    marks = {name: then.get(name, mark) for name, mark in origin.fields}
    return {name: mark for name, mark in marks.items() if mark}


def _other_code(origin: Origin, record: _Record) -> str | None:
    """How a class or function is not the recorded one of its name, if it is not."""
    if not is_same(origin.qualname, record.module, origin.module):
        return f"{origin.qualname} was that of {record.module}, and is now that of {origin.module}"
    if origin.bytecode != record.bytecode and origin.bytecode[:1] == record.bytecode[:1]:  # Under the same Python.
        return f"the code of {origin.qualname} has changed"
    return None


def _edit_of_class(origin: Origin, record: _Record) -> str | None:
    """How its fields have changed, unless it has only gained some with defaults."""
    marks = dict(origin.fields)
    lost = [name for name in record.fields if name not in marks]
    new = [name for name, mark in marks.items() if name not in record.fields and (lost or not mark)]
    edits = [f"{verb} the field {', '.join(names)}" for verb, names in (("lost", lost), ("gained", new)) if names]
    return f"{origin.qualname} has {' and '.join(edits)}" if edits else None


def _changed_defaults(pairs: list[tuple[Origin, _Record]]) -> list[str]:
    """The fields whose defaults are not the recorded ones."""
    return [
        f"{origin.qualname}.{name}"
        for origin, record in pairs
        for name, mark in origin.fields
        if record.fields.get(name, mark) not in (mark, b"")
    ]


def _short_digests(fingerprint: bytes) -> list[bytes]:
    count = fingerprint[SIZE] if len(fingerprint) > SIZE else 0
    return [fingerprint[start : start + 2] for start in range(SIZE + 1, SIZE + 1 + 2 * count, 2)]


class Differences(NamedTuple):
    indexes: frozenset[int]  # Of the arguments that differ.
    total: int  # How many arguments were compared.


def differing(recorded: bytes, present: bytes) -> Differences:
    """Which arguments differ between two fingerprints, as far as their short digests tell."""
    pairs = list(zip_longest(_short_digests(recorded), _short_digests(present)))
    return Differences(frozenset(index for index, (then, now) in enumerate(pairs) if then != now), len(pairs))


def _other_argument(recorded: bytes, present: bytes, positional: list[str], keywords: list[str]) -> str:
    """A phrase that names the arguments whose short digests differ."""
    names = positional + [f"the argument `{keyword}`" for keyword in keywords]
    common = min(recorded[SIZE], present[SIZE])
    found = [names[index] for index in sorted(differing(recorded, present).indexes) if index < common][:5]
    if recorded[SIZE] != present[SIZE]:
        found.append("the number of arguments")
    return f"{' and '.join(found)} differ{'s' * (len(found) == 1)}" if found else "the arguments differ"
