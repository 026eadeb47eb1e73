import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import pickle
import random

import numpy as np
import pydantic
import pytest

from actorflow._format.fingerprint import fingerprint
from actorflow._wire.link import HEADER, MAX_FRAME, FrameError, Frames, frame


def test_messages_come_out_whole_however_the_stream_is_cut():
    rng = random.Random(1)
    for _ in range(200):
        batches = [[(i, rng.randbytes(rng.choice([0, 5, 3000]))) for i in range(rng.randrange(4))] for _ in range(8)]
        stream, frames, found = b"".join(map(frame, batches)), Frames(), []
        while stream:
            cut = rng.choice([0, 1, 7, 8, 9, 100, 5000])
            found += frames.feed(stream[:cut])
            stream = stream[cut:]
        assert found == [message for batch in batches for message in batch]


@pytest.mark.parametrize(
    "data", [HEADER.pack(MAX_FRAME + 1), b"GET / HTTP/1.1\r\n", HEADER.pack(3) + b"abc", HEADER.pack(0), frame(5)]
)
def test_what_is_not_a_frame_is_refused(data):
    with pytest.raises(FrameError):
        Frames().feed(data)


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
    lambda x: [{"id": index, "of": x if index == 3 else [index]} for index in range(7)],
    lambda x: [Box(x) if index == 3 else Slotted(index) if index % 2 else None for index in range(14)],
    lambda x: [[*range(index), x] if index == 3 else [index] for index in range(7)],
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
    rows = [{"a": part, "b": 1}] * 9
    assert fingerprint(rows) == fingerprint([{"b": 1, "a": copy.deepcopy(part)} for _ in rows])
    part.append(part)
    assert fingerprint(part) == fingerprint(copy.deepcopy(part)) != fingerprint([part[0], []])


def test_what_is_shared_many_times_over_is_not_unfolded():
    def nest(leaf):
        for _ in range(20):
            leaf = [leaf] * 8
        return leaf

    assert fingerprint(nest(1)) == fingerprint(nest(1)) != fingerprint(nest(2))


def test_closures_differ_by_what_they_hold():
    def adder(amount):
        return lambda x: x + amount

    first, second, again = (fingerprint(adder(amount)) for amount in (1, 2, 1))
    assert first == again != second
