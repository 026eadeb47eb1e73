"""Values that a step may be given. Run with release 0.1.0, this writes how each is stored and hashed to a file."""

import base64
import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import json
import lzma
import pathlib
import sys
import typing
import uuid

import attrs
import pydantic
from actorflow._core.objects import pack

import actorflow as af
from actorflow import tune, workflow
from actorflow._store.records import RunInfo, StepInfo
from actorflow.workflow._stored import encode


@dataclasses.dataclass
class Plain:
    net: int
    # added: note: str = ""; tags: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(slots=True)
class Slotted:
    net: int
    # added: note: str = ""


@dataclasses.dataclass(slots=True, frozen=True)
class Frozen:
    net: int
    # added: note: str = ""


@attrs.frozen(cache_hash=True)
class Attrs:
    net: int
    # added: note: str = ""


class Pair(typing.NamedTuple):
    net: int
    # added: note: str = ""


class Model(pydantic.BaseModel, extra="allow"):
    net: int
    # added: note: str = ""; _tries: int = 0
    first: int | None = None
    last: int | None = None


class Private(pydantic.BaseModel):
    net: int
    _client: object
    # added: _log: list = pydantic.PrivateAttr(default_factory=list)


class Public(pydantic.BaseModel):
    net: int
    # added: _client: object


@dataclasses.dataclass
class Late:
    net: int
    seen: bool = dataclasses.field(default=False, init=False)

    @functools.cached_property
    def gross(self):
        return 2 * self.net


class Colour(enum.IntFlag):
    RED = 1
    BLUE = 2


class SimpleError(Exception):
    pass


class CodedError(Exception):
    def __init__(self, code):
        super().__init__(f"code {code}")


@af.remote
def double(number):
    return 2 * number


def touched(error):
    vars(error)
    return error


def samples(net=1):
    late, when = Late(net), datetime.datetime(2024, 1, net, tzinfo=datetime.UTC)
    assert late.gross
    records = [cls(net=net) for cls in (Plain, Slotted, Frozen, Attrs, Pair, Model, Private, Public, Late)]
    return {type(record).__name__: record for record in records} | {
        "many": [{"plain": Plain(number), "model": Model(net=net, size=3)} for number in range(20)],
        "cached": late,
        "error": ValueError(net),
        "own errors": [SimpleError(net), CodedError(net), OSError(net, "why", "file"), KeyError(Plain(net))],
        "group": ExceptionGroup("some", [ValueError(net), CodedError(net)]),
        "touched error": touched(ValueError(net)),
        "our errors": [
            af.exceptions.TaskTimeoutError(str(net)),
            af.exceptions.TaskError("Odd", "why", "text"),
            af.exceptions.WorkflowCancellationError("id", "why"),
        ],
        "standard": [when, Colour(3), decimal.Decimal(net), uuid.UUID(int=net), collections.Counter(a=net)],
        "code": [functools.partial(touched, net), double, double.bind(net), Plain],
        "run info": RunInfo("id", "name", workflow.FAILED, when, None, None, None, None, {}, None),
        "step info": StepInfo(net, "name", workflow.FAILED, 1, when, None, None),
        "ours": [workflow.Run(str(net)), workflow.Queue("mail", concurrency=2), workflow.Item(net, "value", "key", 1)],
        "search": [tune.TuneConfig(num_samples=net), tune.uniform(0, 1), tune.RunConfig(name="n")],
    }


def write(file):
    import pickle

    from actorflow._wire.fingerprint import fingerprint

    def hashed(value):
        pack(value, "an argument")  # As a call does first.
        return fingerprint((value,)).hex()

    rows = {}
    for name, value in samples().items():
        stored = encode(value, name)
        rows[name] = {"stored": base64.b64encode(stored).decode(), "made": hashed(value)}
        rows[name]["loaded"] = hashed(pickle.loads(stored))
    pathlib.Path(file).write_bytes(lzma.compress(json.dumps(rows).encode()))


if __name__ == "__main__":
    import arguments

    arguments.write(sys.argv[1])
