"""A hash of a whole value that is the same for equal values, in every process.

Pickle's bytes will not do: they depend on what is shared, on caches, and on the order of sets.
"""

from __future__ import annotations

import marshal

from blake3 import blake3

from actorflow._format.hashing.hasher import tokens_of
from actorflow._format.hashing.tokens import SIZE, VERSION


def fingerprint(value: object) -> bytes:
    """Sixteen bytes that stand for the value.

    Modules and fields that hold their defaults are left out, so that moving a class or adding a field changes nothing.
    To notice a changed default, or a namesake from another module, use `fingerprint_arguments`.
    """
    tokens, met = tokens_of([value])
    bytecode = sorted([origin.bytecode for origin in met if origin.bytecode])
    return blake3(marshal.dumps((tokens, bytecode), VERSION)).digest(SIZE)
