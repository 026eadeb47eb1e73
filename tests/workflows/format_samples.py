"""A value of each kind that can be stored. `format_1.json` holds what commit 2f53059 made of them.

To make that file again, call `write_format_1` with that commit installed.
"""

import base64
import dataclasses
import enum
import json
import pathlib
import typing
import zlib

import numpy
import pydantic

import actorflow as af
from actorflow import serve, tune, workflow
from actorflow._model.objects import Failure
from actorflow.serve._deployment import spec_of
from actorflow.serve._specs import DesiredState
from actorflow.workflow._stored import encode, stored_error

FORMAT_1 = pathlib.Path(__file__).with_name("format_1.json")


class Colour(enum.Enum):
    RED = 1


class Pair(typing.NamedTuple):
    left: int
    right: int


@dataclasses.dataclass(frozen=True)
class Point:
    x: int


@dataclasses.dataclass(frozen=True, slots=True)
class Size:
    width: int


class Order(pydantic.BaseModel):
    cents: int


class Declined(Exception):
    def __init__(self, *, point):
        self.point = point


@af.remote
def double(number):
    return 2 * number


@af.remote(num_cpus=0, mode="loop")
class Echo:
    async def echo(self, value):
        return value


@af.durable
class Tally:
    def add(self):
        pass


@serve.deployment(user_config={"level": Colour.RED})
class Greeter:
    def __init__(self, other=None):
        self.other = other

    def reconfigure(self, config):
        pass


def error():
    try:
        raise Declined(point=Point(1)) from af.exceptions.TaskTimeoutError("slow")
    except Declined as raised:
        return raised


def local_step():
    @af.remote(retry_exceptions=[af.exceptions.StoreError], runtime_env={"env_vars": {"A": "b"}})
    def triple(number):
        return af.get(af.put(3 * number))

    return triple


def stored_samples():
    """Needs a node."""
    queue = workflow.Queue("mail", concurrency=2)
    step = double.options(queue=queue, **workflow.options(task_id="twice"))
    app = spec_of(Greeter.bind(Greeter.bind()), "app", "/")
    app.deployments.update({name: spec._replace(path=(), folder="") for name, spec in app.deployments.items()})
    values = {
        "plain": {"a": [1, 2.0, None, b"b"]},
        "records": [Colour.RED, Pair(1, 2), {Point(1)}, Size(3), Order(cents=5)],
        "refs": [af.put(Point(1)), af.put([af.put(workflow.handle("a"))])],
        "buffer": (numpy.zeros(40_000), workflow.handle("a")),
        "ours": [workflow.handle("a"), queue, workflow.FAILED, workflow.receive, Tally.get("k")],
        "actor": Echo.options(name="echo", get_if_exists=True).remote(),
        "graph": double.bind(workflow.sleep(1)),
        "search": [tune.TuneConfig(num_samples=3), tune.uniform(0, 1), tune.RunConfig(name="n")],
        "serve": DesiredState(serve.HTTPOptions(), [app]),
        "code": [step, local_step()],
    }
    stored = {name: encode(value, name) for name, value in values.items()}
    return stored | {"error": stored_error(Failure.of(error()))[1]}


def write_format_1():

    af.init(num_cpus=1)
    packed = {name: base64.b64encode(zlib.compress(data)).decode() for name, data in stored_samples().items()}
    FORMAT_1.write_text(json.dumps(packed, indent=1) + "\n")
