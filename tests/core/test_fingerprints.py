import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import gc
import pathlib
import pickle
import random
import threading
import typing
import uuid
import weakref
import zoneinfo

import attrs
import numpy as np
import pydantic
import pytest

from actorflow._format.fields import fields_of
from actorflow._format.fingerprint import fingerprint


def test_a_fingerprint_is_the_same_under_any_hash_seed(project):
    script = project.write(
        "script.py",
        """
        import dataclasses, enum
        from actorflow._format.fingerprint import fingerprint

        class Colour(enum.Enum):
            RED = 1

        @dataclasses.dataclass(frozen=True)
        class Tag:
            name: str

        words = {f"word{i}" for i in range(50)}
        value = [words, {Tag(w) for w in words}, {w: [w] for w in words}, {frozenset(words): Colour.RED}]
        print(fingerprint([value, lambda x: x in {"a", "b", "c", "d"}]).hex())
        """,
    )
    assert len({project.python(script, env={"PYTHONHASHSEED": seed}).stdout for seed in "123"}) == 1


@dataclasses.dataclass
class Box:
    content: object


class Model(pydantic.BaseModel):
    content: object


class Slotted:
    __slots__ = ("content",)

    def __init__(self, content):
        self.content = content


class Marked(set):
    pass


class Colour(enum.Enum):
    RED, BLUE = 1, 2


def marked(content):
    value = Marked({1})
    value.mark = content
    return value


WRAPPERS = [
    lambda x: [*range(300), x, *range(300)],
    lambda x: ("a", x),
    lambda x: [x] * 7,
    lambda x: [x] * 20,
    lambda x: [{"id": index, "of": x if index == 3 else [index]} for index in range(20)],
    lambda x: [Box(x) if index == 3 else Slotted(index) if index % 2 else None for index in range(40)],
    lambda x: [[*range(index), x] if index == 3 else [index] for index in range(20)],
    lambda x: {**dict.fromkeys(range(200)), 77: x},
    lambda x: {("key", 1): x, None: 2},
    lambda x: collections.OrderedDict(a=1, b=x),
    lambda x: collections.defaultdict(list, a=x),
    lambda x: collections.deque([x, 1]),
    lambda x: Model(content=x),
    lambda x: ValueError("why", x),
    Box,
    Slotted,
    marked,
]
LEAVES = [
    *(None, 0, False, 0.0, -0.0, "", b"", "0", (), [], {}, set(), [[]], [(), ()], ["ab", "c"], ["a", "bc"], {0}),
    *(10**30, "\ud800", bytearray(b"0"), Colour.RED, Colour.BLUE, Box, Model, decimal.Decimal("0.1"), range(3)),
    *(datetime.date(2020, 1, 1), datetime.date(2020, 1, 2), {"a": 1, "b": 2}, {"a": 2, "b": 1}),
    *(np.zeros(6), np.zeros((2, 3)), np.zeros(6, "int64"), np.eye(3, k=1), np.eye(3, k=1).T),
]


def test_a_change_at_any_depth_changes_the_fingerprint_and_a_copy_does_not():
    rng = random.Random(2)
    for _ in range(40):
        values = LEAVES
        for wrap in rng.choices(WRAPPERS, k=rng.randrange(4)):
            values = list(map(wrap, values))
        prints = list(map(fingerprint, values))
        assert len(set(prints)) == len(values)
        assert list(map(fingerprint, pickle.loads(pickle.dumps(values, 5)))) == prints


@pytest.mark.parametrize("large", [np.zeros(10**6), np.zeros((2000, 1000))[:, ::2], [0] * 10**5, bytearray(10**6)])
def test_one_changed_item_of_a_large_value_changes_the_fingerprint(large):
    rng, before = random.Random(3), fingerprint(large)
    for index in (0, -1, *rng.sample(range(len(large)), 3)):
        large[index] = 1
        assert fingerprint(large) != before
        large[index] = 0
    assert fingerprint(large) == before


def test_sharing_and_cycles_do_not_upset_a_fingerprint():
    part = [Box("x" * 200)]
    assert fingerprint([part, part]) == fingerprint([part, copy.deepcopy(part)])
    rows = [{"a": part, "b": 1}] * 20
    assert fingerprint(rows) == fingerprint([{"b": 1, "a": copy.deepcopy(part)} for _ in rows])
    part.append(part)
    assert fingerprint(part) == fingerprint(copy.deepcopy(part)) != fingerprint([part[0], []])


def test_what_is_shared_many_times_over_is_not_unfolded():
    def nest(leaf):
        for _ in range(20):
            leaf = [leaf] * 16
        return leaf

    assert fingerprint(nest(1)) == fingerprint(nest(1)) != fingerprint(nest(2))


def test_closures_differ_by_what_they_hold():
    def adder(amount):
        return lambda x: x + amount

    first, second, again = (fingerprint(adder(amount)) for amount in (1, 2, 1))
    assert first == again != second


def test_functions_differ_by_their_code_and_by_what_they_are_bound_to():
    def retrying(times):
        return functools.wraps(marked)(lambda content: [marked(content)] * times)

    values = [
        *(lambda a, b: a - b, lambda a, b: b - a, lambda a, b: a and b, lambda a, b: a or b),
        *(Order(1).total, Order(2).total, Order.total, [1].append, [2].append),
        *(functools.partial(marked, 1), functools.partial(marked, 2), functools.partial(marked, content=1)),
        *(marked, retrying(1), retrying(2)),
    ]
    assert len(set(map(fingerprint, values))) == len(values)
    assert fingerprint(Order(1).total) == fingerprint(Order(1).total)


@dataclasses.dataclass
class Order:
    id: object
    express: object = False
    tags: list = dataclasses.field(default_factory=list)

    def total(self):
        return 0

    @functools.cached_property
    def summary(self):
        return [self.id]


class Refund(Order):
    pass


T = typing.TypeVar("T")


class Page(pydantic.BaseModel, typing.Generic[T], extra="allow"):
    item: object
    size: int = 10
    _cursor: int = 0

    @functools.cached_property
    def summary(self):
        return [self.item]


PAGES = [Page[int], Page[str]]


@attrs.define
class Line:
    item: object
    count: int = 1

    @functools.cached_property
    def summary(self):
        return [self.item]


class Pair(typing.NamedTuple):
    first: object
    second: object = None


class Word(enum.StrEnum):
    A = "a"


class Number(int):
    pass


DAY = datetime.datetime(2020, 1, 1)
ATOMS = [
    *(None, 0, 1, False, True, 1.0, "1", b"1", "", "a", Word.A, Number(1), "x" * 300, "x" * 2000, b"x" * 2000),
    *(DAY, DAY.date(), DAY.time(), "2020-01-01", DAY.replace(fold=1), DAY.replace(tzinfo=datetime.UTC), Colour.RED),
    *(datetime.timedelta(1), decimal.Decimal(1), fractions.Fraction(1), uuid.UUID(int=1), pathlib.Path("a"), Order),
]
SHAPES = {
    "list": list,
    "tuple": tuple,
    "deque": collections.deque,
    "dict": lambda parts: {f"key{index}": part for index, part in enumerate(parts)},
    "by number": lambda parts: dict(enumerate(parts)),
    "by pair": lambda parts: {(index, "a"): part for index, part in enumerate(parts)},
    "set": lambda parts: {Slotted(pair) for pair in enumerate(parts)},
    "order": lambda parts: Order(*parts),
    "refund": lambda parts: Refund(*parts),
    "line": lambda parts: Line(*parts),
    "pair": lambda parts: Pair(*parts),
    "page": lambda parts: PAGES[0](item=parts[0], extra=parts[1]),
    "other page": lambda parts: PAGES[1](item=parts[0], extra=parts[1]),
}
RECORDS = ["order", "refund", "line", "pair", "page", "other page"]


def random_plan(rng, depth):
    """An atom's number, or a shape and the plans of its parts. Long lists hold a few plans over and over."""
    if depth == 0 or rng.random() < 0.2:
        return rng.randrange(len(ATOMS))
    shape = rng.choice(list(SHAPES))
    choices = [random_plan(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    width = 2 if shape in RECORDS else rng.choice([1, 2, 3, 20] if depth != 2 else [1, 2, 5])
    return shape, tuple(rng.choices(choices, k=width))


def built(plan, rng, shared):
    """Equal parts are shared or not, dicts are in any order, and caches are filled or not."""
    if isinstance(plan, int):
        return ATOMS[plan]
    if plan in shared and rng.random() < 0.5:
        return shared[plan]
    value = SHAPES[plan[0]]([built(part, rng, shared) for part in plan[1]])
    if type(value) is dict:
        value = dict(rng.sample(list(value.items()), len(value)))
    if rng.random() < 0.5:
        getattr(value, "summary", None)
        if isinstance(value, Page):
            value.size = 10
    shared[plan] = value
    return value


def mutated(plan, rng):
    if isinstance(plan, int):
        return rng.choice([other for other in range(len(ATOMS)) if other != plan])
    shape, parts = plan
    if rng.random() < 0.15:
        return rng.choice(
            [other for other in (RECORDS if shape in RECORDS else list(SHAPES)[:7]) if other != shape]
        ), parts
    place = rng.randrange(len(parts))
    return shape, (*parts[:place], mutated(parts[place], rng), *parts[place + 1 :])


def test_equal_values_agree_however_they_were_built_and_a_mutated_one_differs():
    rng = random.Random(4)
    for _ in range(400):
        plan = random_plan(rng, 4)
        value = built(plan, rng, {})
        expected = fingerprint(value)
        assert fingerprint(built(plan, rng, {})) == expected, plan
        assert fingerprint(pickle.loads(pickle.dumps(value))) == expected, plan
        assert fingerprint(built(other := mutated(plan, rng), rng, {})) != expected, (plan, other)


class Job:
    def __init__(self, name):
        self.name, self.before, self.after = name, set(), []


def linked(names, links, rng):
    jobs = {index: Job(names[index]) for index in rng.sample(range(len(names)), len(names))}
    for first, second in links:
        jobs[first].after.append(jobs[second])
        jobs[second].before.add(jobs[first])
    return jobs


def test_cycles_through_sets_agree_wherever_their_objects_lie():
    rng = random.Random(5)
    for _ in range(150):
        names = rng.choices("ab", k=rng.choice([2, 5, 20]))
        links = [(rng.randrange(len(names)), rng.randrange(len(names))) for _ in range(2 * len(names))]
        expected = fingerprint(jobs := linked(names, links, rng))
        assert fingerprint(linked(names, links, rng)) == fingerprint(pickle.loads(pickle.dumps(jobs))) == expected
        assert fingerprint(linked(names, links[1:], rng)) != expected
        assert fingerprint(linked([*names[:-1], "c"], links, rng)) != expected


def test_sharing_within_a_cycle_does_not_count():
    def ring(is_shared):
        root = []
        root += [[root]] * 3 if is_shared else [[root] for _ in range(3)]
        return root

    assert fingerprint(ring(True)) == fingerprint(ring(False))


def test_a_long_ring_of_like_objects_is_told_from_one_that_is_longer():
    def ring(size):
        return linked(["first"] + ["a"] * size, [(n, (n + 1) % (size + 1)) for n in range(size + 1)], rng)[0]

    rng = random.Random(6)
    assert fingerprint(ring(3000)) == fingerprint(ring(3000)) != fingerprint(ring(3001))


def test_a_deep_value_agrees_from_any_depth_of_the_stack():
    def nest(leaf, depth):
        for level in range(depth):
            leaf = [Order(leaf)] * (20 if level % 50 == 0 else 1)
        return leaf

    def from_depth(frames, value):
        return from_depth(frames - 1, value) if frames else fingerprint(value)

    assert fingerprint(nest(1, 5000)) == fingerprint(nest(1, 5000)) != fingerprint(nest(2, 5000))
    assert from_depth(0, nest(1, 200)) == from_depth(700, nest(1, 200))


def test_a_long_text_that_is_shared_many_times_is_not_copied_for_each():
    text = "x" * 10**7
    assert fingerprint([{"text": text}] * 10**5) != fingerprint([{"text": text + "y"}] * 10**5)


class RefusedError(Exception):
    def __init__(self, code, holder=None):
        super().__init__("refused")
        self.code, self.holder = code, holder


def test_an_error_is_known_by_its_class_and_fields_and_not_by_where_it_was_raised():
    with pytest.raises(RefusedError) as raised:
        raise RefusedError(1) from KeyError()
    assert fingerprint(raised.value) == fingerprint(RefusedError(1))
    values = [RefusedError(1), RefusedError(2), RefusedError(1, threading.Lock()), ValueError("a"), KeyError("a")]
    values += [OSError(2, "gone", "a"), OSError(2, "gone", "b"), ExceptionGroup("a", [ValueError(1)])]
    assert len(set(map(fingerprint, values))) == len(values)


def test_what_lies_outside_the_fields_counts():
    order, page = Order(1), Page(item=1)
    order.discount, page._cursor = 5, 5
    assert fingerprint(order) != fingerprint(Order(1))
    assert fingerprint(page) != fingerprint(Page(item=1))


@pytest.mark.parametrize("value", [threading.Lock(), (item for item in ())], ids=["lock", "generator"])
def test_what_cannot_be_read_is_refused(value):
    with pytest.raises(TypeError, match="cannot pickle"):
        fingerprint([value])


class Access(enum.Flag):
    READ, WRITE = 1, 2


def test_the_fingerprint_of_format_2_never_changes():
    values = [*ATOMS, *(make([1, "a"]) for make in SHAPES.values()), Access.READ | Access.WRITE, RefusedError(1)]
    values += [{"a", "b"}, Box(None), linked("ab", [(0, 1)], random.Random())]
    assert fingerprint(values[:-1] * 20).hex() == "ad7d155831c796c4da767fa5b037f5cf"
    assert fingerprint(values).hex() == "547bb2e4ac34117b044e50f07556353e"


def test_what_each_python_pickles_in_its_own_way_has_one_fingerprint():
    values = [DAY.replace(tzinfo=zoneinfo.ZoneInfo("UTC")), int | None, typing.Literal["a"], list[int]]
    assert fingerprint(values).hex() == "b9524821e7d0f449e7d177835868dc9a"
    assert len(set(map(fingerprint, [*values, int | str, list[str], list, DAY.replace(tzinfo=datetime.UTC)]))) == 8


def test_only_a_constant_or_an_empty_container_is_a_default():
    @dataclasses.dataclass
    class Plain:
        required: int
        constant: int = 3
        empty: list = dataclasses.field(default_factory=list)
        fresh: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)

    class Checked(pydantic.BaseModel):
        required: int
        constant: int = 3
        empty: list = []
        fresh: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)

    @pydantic.dataclasses.dataclass
    class Both:
        required: int
        constant: int = pydantic.Field(3)
        empty: list = pydantic.Field(default_factory=list[int])
        fresh: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)

    @attrs.define
    class Defined:
        required: int
        constant: int = 3
        empty: list = attrs.Factory(list)
        fresh: uuid.UUID = attrs.Factory(uuid.uuid4)

    for cls in (Plain, Checked, Both, Defined):
        fields = fields_of(cls)
        assert [field.name for field in fields] == ["required", "constant", "empty", "fresh"]
        assert {field.name: field.default() for field in fields if field.has_default} == {"constant": 3, "empty": []}
        assert fields[2].default() is not fields[2].default()
    assert [field.has_default for field in fields_of(Pair)] == [False, True]
    assert fields_of(Job) is None


def test_asking_for_its_fields_does_not_keep_a_class_alive():
    cls = dataclasses.make_dataclass("Passing", [("size", int, 1)])
    assert fields_of(cls)
    alive = weakref.ref(cls)
    del cls
    gc.collect()
    assert alive() is None
