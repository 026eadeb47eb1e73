"""Runs of format 1 are checked with its fingerprint. The digests here are what the release that wrote it gives."""

import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import math
import uuid

import pytest

import actorflow as af
from actorflow import workflow
from actorflow._api import handles
from actorflow._durable.invocations import CallOptions
from actorflow._format.fingerprint_v1 import fingerprint
from actorflow.serve.handle import DeploymentHandle, Target


@dataclasses.dataclass
class Order:
    id: int
    express: bool = False


class Colour(enum.Enum):
    RED = 1


@af.remote
def double(x):
    return 2 * x


@af.durable
class Account:
    async def add(self):
        pass


def named_actor():
    handle = object.__new__(handles.ActorHandle)
    handle._name = "counter"
    return handle


def actor_method():
    method = object.__new__(handles.ActorMethod)
    method._handle, method._name = named_actor(), "add"
    return method


PINNED = {
    "scalars": ((1, "a", 2.5, None, True, b"x"), "e71f902ea21d3256a795484dfe60add3"),
    "keywords": ([(1,), {"b": [1, 2], "a": {"x", "y"}}], "36bdec032f4992ccb955c1ca341a828e"),
    "records": ([{"id": n, "on": datetime.date(2024, 1, n)} for n in range(1, 9)], "1eddc48ca26b7f0ec856fa66d7175fb2"),
    "classes": ([Order(1), Colour.RED, Order, collections.OrderedDict(a=1)], "9b821efa39f53345181f46a1cc7757d2"),
    "standard": ([decimal.Decimal("1.5"), uuid.UUID(int=5), ValueError("why")], "5a72c254a3fa5baaa2c98b9c545040f7"),
    "functions": ([math.sqrt, double, functools.partial(named_actor, 1)], "d62273a43b633fa9786ca85890d5ff27"),
    "graph": (double.bind(double.bind(1)), "6a52587a442fc4af8118739e6eb2dae5"),
    "run": (workflow.Run("order-1"), "8988d6d3f34ee8827a1e995e0ff5c931"),
    "error": (af.exceptions.GetTimeoutError("late"), "fc2a3b176e9db76ab8f0934e86b0fa93"),
    "named actor": ([named_actor(), actor_method()], "83d98d443d5796c192fb1602447f1988"),
    "actor step": (handles._Target("counter", None, "add", {}), "df81a5baa808188f5a5df75928cee2a2"),
    "durable actor": ([Account.get("a"), Account.get("a").add], "f5d680550ef1531c61528b5c061f5c08"),
    "durable step": (CallOptions("key"), "ceae64cee008ebb533cc44e9fa3901ea"),
    "deployment": (DeploymentHandle(Target("app", "model", "__call__"), False), "7e2a712d233e408c231afc413d82c4e0"),
}


@pytest.mark.parametrize(("value", "digest"), PINNED.values(), ids=PINNED)
def test_the_fingerprint_of_format_1_never_changes(value, digest):
    assert fingerprint(value).hex() == digest
