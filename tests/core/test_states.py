"""The table of a call's states, the search for deadlocks, and values in a process without a node."""

import os
import time
from collections import defaultdict

import pytest
from support import until

import actorflow as af
from actorflow._model.call_state import CALL_TRANSITIONS, Call, CallState
from actorflow._model.objects import ObjectRef, pack, unpack
from actorflow._scheduling.deadlocks import find_deadlock


@pytest.fixture
def moves(monkeypatch):
    """The states that calls are seen to move to, by the state that they were in."""
    seen, slot = defaultdict(set), Call.state

    def move(call, state):
        if state is not CallState.NEW:
            seen[slot.__get__(call)].add(state)
        slot.__set__(call, state)

    monkeypatch.setattr(Call, "state", property(slot.__get__, move))
    return seen


def act(what, *_):
    if what == "raise":
        raise KeyError(what)
    if what == "die":
        os._exit(1)
    time.sleep({"slow": 0.05, "hang": 60}.get(what, 0))


@af.remote(max_restarts=-1, max_task_retries=1)
class Doer:
    def act(self, what, *_):
        act(what)


def test_calls_move_only_as_the_table_allows(moves, node):
    task, doer = af.remote(max_retries=1)(act), Doer.remote()
    for target in (task, doer.act):
        for _ in range(20):  # Over a direct channel.
            af.get(target.remote("plain"))
        af.get(target.remote("slow"))
        # Short calls are sent ahead, and taken back from behind a slow one or a crash.
        refs = [target.remote(what) for what in ["plain"] * 300 + ["slow", "die"] + ["plain"] * 300]
        refs += [target.remote("plain", target.remote(what)) for what in ("slow", "raise")]
        refs += [target.options(retry_exceptions=True, retry_delay=0.01).remote("raise")]
        refs += [target.options(timeout=0.01).remote("slow")]
        af.wait(refs, num_returns=len(refs))

        retrying = target.options(retry_exceptions=True, retry_delay=60).remote("raise")
        until(lambda: retrying._state and retrying._state.state is CallState.AWAITING_RETRY)  # noqa: B023
        af.cancel(retrying)
        hanging = [target.remote("hang") for _ in range(5)]
        for ref in (target.remote("plain", hanging[0]), *reversed(hanging)):
            af.cancel(ref, force=True)
    af.shutdown()

    for state, seen in moves.items():
        assert seen <= CALL_TRANSITIONS[state], state
    assert set(moves) == set(CallState) - {CallState.FINISHED}


@pytest.mark.parametrize(
    ("graph", "stuck"),
    [
        ({"a": ("", 0)}, ""),
        ({"a": ("a", 1)}, "a"),
        ({"a": ("b", 1), "b": ("c", 1), "c": ("a", 1)}, "abc"),
        ({"a": ("b", 1), "b": ("c", 1), "c": ("b", 1)}, "abc"),  # It waits for a cycle that it is not in.
        ({"a": ("bc", 1), "b": ("a", 1), "c": ("", 0)}, ""),  # Either will do, and one can end.
        ({"a": ("bc", 2), "b": ("a", 1), "c": ("", 0)}, "ab"),
    ],
)
def test_a_deadlock_is_found_only_where_too_few_can_end(graph, stuck):
    assert "".join(find_deadlock("a", graph.__getitem__)) == stuck


def test_a_large_value_is_packed_without_starting_a_node_and_can_be_sent_later():
    value = bytearray(os.urandom(2 << 20))
    payload, original = pack([value], "a value"), bytes(value)
    value[:] = bytes(len(value))
    assert not af.is_initialized()
    assert unpack(payload) == [original]

    af.init(num_cpus=1)
    assert af.get(af.remote(lambda values: bytes(values[0])).remote(ObjectRef(payload))) == original
