"""The libraries' interface, and the stored forms that the libraries' named records must keep."""

import asyncio
import pickle

import actorflow as af
from actorflow._library import node, public
from actorflow._library.stored import decode
from actorflow._trials import events as ev
from actorflow._trials.state import Trial
from actorflow._trials.values import Fault, RecordedDict


def test_public_holds_the_packages_own_objects():
    types = {"ActorHandle", "RemoteFunction"}
    assert all(getattr(public, name) is getattr(af, name) for name in set(public.__all__) - types)


def test_events_are_stored_as_the_plain_tuples_of_earlier_releases():
    stored = {
        ("began", "fit", "loss", "min", 3): ev.Began("fit", "loss", "min", 3),
        ("status", 0, "ERROR", 1, ("line", "text", b"")): ev.StatusChanged(0, "ERROR", 1, Fault("line", "text", b"")),
        ("rewound", 0): ev.Rewound(0),
    }
    pairs = [
        *stored.items(),
        (("trial", "id", {"x": 1}, ({"x": 0}, None)), ev.TrialAdded("id", {"x": 1}, RecordedDict({"x": 0}))),
        (("report", 0, {"loss": 1}, b"exact", 2), ev.Reported(0, RecordedDict({"loss": 1}, b"exact"), 2)),
        (("dropped", 0, [2]), ev.CheckpointsDropped(0, [2])),
    ]
    item = ev.encode_events(event for _, event in pairs)
    assert repr(decode(item)) == repr([plain for plain, _ in pairs])
    assert repr(list(ev.decode_events(item))) == repr([event for _, event in pairs])


def test_a_pickled_trial_holds_plain_tuples():
    trial = Trial(0, "id", "/path", {}, RecordedDict({"x": 1}), {}, reports=[RecordedDict({"loss": 2})])
    data = pickle.dumps(trial)
    assert b"RecordedDict" not in data
    copy = pickle.loads(data)
    assert (copy.last_result, copy.draws.load()) == ({"loss": 2}, {"x": 1})


async def test_a_supervised_loop_is_restarted_as_part_of_its_actor(caplog):
    @af.remote(mode="loop")
    class Owner:
        async def run(self):
            seen, done = [], asyncio.Event()

            async def work():
                seen.append(af.get_runtime_context().get_actor_id())
                if len(seen) == 1:
                    raise RuntimeError("once")
                done.set()

            node.supervise("the test's loop", work)
            await done.wait()
            return seen, af.get_runtime_context().get_actor_id()

    async with af.Node():
        seen, actor_id = await Owner.remote().run.remote()
    assert actor_id and seen == [actor_id, actor_id]
    assert "the test's loop failed, and is being restarted" in caplog.text
