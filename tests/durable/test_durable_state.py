"""Whatever state a durable actor is allowed to have comes back whole."""

import array
import collections
import dataclasses
import functools
import pickle
import random
import threading
import types

import pydantic
import pytest
from runs_support import sql

import actorflow as af
from actorflow.exceptions import SerializationError


class Scripted:
    __slots__ = ()

    def run(self, action):
        return action(self)


def actor(*bases, **members):
    return af.durable(type("Subject", (Scripted, *bases), members)).get(1)


async def reloaded(handle, action):
    """A call that raises makes the next one load the state from what was committed."""
    with pytest.raises(ZeroDivisionError):
        await handle.run.remote(lambda self: 1 / 0)
    return await handle.run.remote(action)


@dataclasses.dataclass
class Part:
    parent: object


def bump(self):
    self.count += 1


def refer_to_self(self):
    self.count = 0
    self.ways = [
        self.bump,
        functools.partial(bump, self),
        lambda: self.bump(),
        types.MethodType(lambda this: this.bump(), self),
    ]
    self.parents = {"deep": [(Part(self),)], self: ValueError(self)}


@pytest.mark.parametrize("slots", [{}, {"__slots__": ("count", "ways", "parents")}], ids=["dict", "slots"])
async def test_every_reference_to_self_is_to_the_live_instance(slots):
    subject = actor(__init__=refer_to_self, bump=bump, **slots)

    def use(self):
        for way in self.ways:
            way()
        return self.count, self.parents["deep"][0][0].parent is self, self.parents[self].args[0] is self

    async with af.Node():
        assert [await reloaded(subject, use) for _ in range(3)] == [(count, True, True) for count in (4, 8, 12)]


async def test_a_stored_method_is_the_classes_own_after_an_edit():
    def keep(self):
        self.greet = self.hello = self.hello

    async with af.Node():
        await actor(hello=lambda self: "old").run.remote(keep)
        assert await actor(hello=lambda self: "new").run.remote(lambda self: self.greet()) == "new"


class Order:
    def __init__(self):
        self.count, self.handlers = 0, {"pay": self.bump}

    bump = bump
    run = Scripted.run


async def test_a_method_that_format_1_bound_to_a_copy_is_bound_to_the_actor():
    order = af.durable(Order).get(1)
    async with af.Node():
        await order.bump.remote()
    sql("UPDATE {actors} SET state = ?", pickle.dumps(vars(Order()) | {"count": 7}))
    async with af.Node():
        assert await order.run.remote(lambda self: (self.handlers["pay"](), self.count)[1]) == 8


@pytest.mark.parametrize(
    ("base", "first", "change", "expected"),
    [
        (dict, [{"old": 1}], lambda self: (self.clear(), self.update(b=2, a=3)), ["b", "a"]),
        (collections.OrderedDict, [{"a": 1, "b": 2}], lambda self: self.move_to_end("a"), ["b", "a"]),
        (collections.defaultdict, [list], lambda self: self["a"].append(1), ["a"]),
        (collections.Counter, ["aab"], lambda self: self.update("c"), ["a", "b", "c"]),
        (collections.UserDict, [], lambda self: self.update(a=1), ["a"]),
        (list, [[1]], lambda self: self.append(2), [1, 2]),
        (list, [[1]], lambda self: self.clear(), []),
        (set, [[1]], lambda self: self.symmetric_difference_update({1, 2}), [2]),
        (collections.deque, [[1, 2], 2], lambda self: self.append(3), [2, 3]),
        (bytearray, [b"a"], lambda self: self.append(1), [97, 1]),
    ],
)
async def test_a_container_keeps_its_items_and_its_attributes(base, first, change, expected):
    class Fresh(base):
        def __init__(self):
            super().__init__(*first)

    def apply(self):
        change(self)
        self.note = "kept"
        return repr(self)

    subject = actor(Fresh)
    async with af.Node():
        shown = await subject.run.remote(apply)
        assert await reloaded(subject, lambda self: (list(self), self.note, repr(self))) == (expected, "kept", shown)


async def test_a_container_needs_no_constructor_and_its_overrides_see_each_item_once():
    def doubling(self, key, value):
        dict.__setitem__(self, key, value * 2)

    subject = actor(dict, __setitem__=doubling)
    async with af.Node():
        await subject.run.remote(lambda self: self.__setitem__("a", 1))
        assert await reloaded(subject, lambda self: dict(self)) == {"a": 2}
        with pytest.raises(SerializationError, match="no longer built on a container"):
            await actor().run.remote(len)


class Cents:
    def __set__(self, instance, value):
        vars(instance)["price"] = value * 100


class Model(pydantic.BaseModel):
    gone: int = 1
    price: int = 0


@pytest.mark.parametrize("kind", ["dict", "slots", "model"])
async def test_a_deleted_attribute_stays_deleted_and_a_descriptor_sees_a_value_once(kind):
    def make(self):
        self.gone = 1

    def change(self):
        del self.gone
        self.price = 3 if kind == "dict" else 300

    members = {"price": Cents()} if kind == "dict" else {"__slots__": ("gone", "price")}
    subject = actor(Model) if kind == "model" else actor(__init__=make, **members)
    async with af.Node():
        await subject.run.remote(change)
        for _ in range(2):
            assert await reloaded(subject, lambda self: (hasattr(self, "gone"), self.price)) == (False, 300)


async def test_state_that_could_not_come_back_is_refused():
    for base in (int, str, tuple, frozenset, array.array, Exception, threading.local):
        with pytest.raises(TypeError, match="whose state is not in attributes"):
            actor(base)

    def enclose(self):
        class Helper:
            def owner(_):
                return self

        self.helper = Helper()

    async with af.Node():
        with pytest.raises(SerializationError, match="uses the actor's `self`"):
            await actor().run.remote(enclose)
        with pytest.raises(SerializationError, match="needs a __setstate__"):
            await actor(__getstate__=lambda self: [1]).run.remote(repr)
        dice = actor(random.Random)  # It is written in C, but says what its state is.
        await dice.run.remote(lambda self: self.seed(1))
        assert await reloaded(dice, lambda self: self.random()) == random.Random(1).random()
