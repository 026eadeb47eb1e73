"""Placement groups and scheduling strategies on one private node."""

import os
import threading

import pytest
from support import is_alive, until

import actorflow as af
from actorflow._scheduling.capacity import Capacity, lay_out
from actorflow._scheduling.resources import UNIT, ResourceRequest
from actorflow.exceptions import ActorDiedError, UnschedulableError
from actorflow.util import get_current_placement_group, placement_group, remove_placement_group
from actorflow.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy


def inside(group, index=-1, capture=None):
    return {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, index, capture)}


@af.remote(mode="thread")
def group_and_gpus():
    return get_current_placement_group(), af.get_gpu_ids()


@af.remote(num_cpus=1, mode="thread")
class Holder:
    def pid(self):
        return os.getpid()


def free_cpus():
    return af.available_resources().get("CPU", 0)


def test_a_group_is_granted_whole_or_not_at_all_and_removing_it_ends_what_runs_in_it():
    af.init(num_cpus=3)
    first = placement_group([{"CPU": 1}, {"CPU": 1}])
    second = placement_group([{"CPU": 1}, {"CPU": 1}])
    early = group_and_gpus.options(**inside(second)).remote()
    assert af.get(first.ready()) == first
    assert first.wait(0) and not second.wait(0.1)
    assert free_cpus() == 1

    actor = Holder.options(mode="process", **inside(first, 0)).remote()
    pid = af.get(actor.pid.remote())
    behind = group_and_gpus.options(**inside(first, 0)).remote()
    assert af.get(group_and_gpus.options(**inside(first)).remote())[0] == first
    assert af.get(group_and_gpus.remote())[0] is None

    remove_placement_group(first)
    with pytest.raises(ActorDiedError, match="was removed"):
        af.get(actor.pid.remote())
    for ref in (behind, first.ready(), group_and_gpus.options(**inside(first)).remote()):
        with pytest.raises(UnschedulableError, match="was removed"):
            af.get(ref)
    assert af.get(early)[0] == second
    until(lambda: not is_alive(pid))
    remove_placement_group(second)
    until(lambda: free_cpus() == 3)


def test_an_actor_for_any_bundle_takes_the_one_that_comes_free():
    af.init(num_cpus=2)
    group = placement_group([{"CPU": 1}] * 2)
    actors = [Holder.options(**inside(group)).remote() for _ in range(3)]
    af.get([actor.pid.remote() for actor in actors[:2]])
    assert not af.wait([third := actors[2].pid.remote()], timeout=0.1)[0]
    af.kill(actors[1])
    assert af.get(third) == os.getpid()


barrier = threading.Barrier(3)


def test_blocked_tasks_lend_their_bundles_and_children_are_captured():
    @af.remote(mode="thread")
    def parent():
        return af.get(group_and_gpus.remote())[0]

    @af.remote
    async def meet():
        import asyncio

        await asyncio.to_thread(barrier.wait, 60)

    @af.remote(mode="thread")
    def waiter():
        af.get(meet.remote())

    af.init(num_cpus=2)
    group = placement_group([{"CPU": 1}] * 2)
    assert af.get([parent.options(**inside(group, capture=True)).remote() for _ in range(5)]) == [group] * 5
    assert af.get([waiter.options(**inside(group)).remote() for _ in range(3)]) == [None] * 3


def test_each_bundle_keeps_its_own_gpus(monkeypatch):
    names = [f"test-{os.getpid()}-{index}" for index in range(2)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(names))
    af.init(num_cpus=3)
    group = placement_group([{"CPU": 1, "GPU": share} for share in (0.5, 1, 0.5)])
    given = [af.get(group_and_gpus.options(num_gpus=0.5, **inside(group, i)).remote())[1] for i in range(3)]
    assert given[0] == given[2] and sorted(given[0] + given[1]) == names
    with pytest.raises(UnschedulableError, match=r"asks for 1 CPU, 1 GPU, but its bundle .* has 1 CPU, 0\.5 GPU"):
        af.get(group_and_gpus.options(num_gpus=1, **inside(group, 0)).remote())


def test_what_can_never_be_placed_fails_at_once(node):
    for group in (placement_group([{"CPU": 1}] * 3), placement_group([{"CPU": 1}] * 2, "STRICT_SPREAD")):
        for ref in (group.ready(), group_and_gpus.options(**inside(group)).remote()):
            with pytest.raises(UnschedulableError, match=r"for [23] bundles of 1 CPU .* this node has 2 CPU"):
                af.get(ref)

    def on(node_id, soft):
        return group_and_gpus.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft)).remote()

    assert af.get([on(af.get_runtime_context().node_id, False), on("elsewhere", True)]) == [(None, [])] * 2
    with pytest.raises(UnschedulableError, match="on the node elsewhere"):
        af.get(on("elsewhere", False))


def test_bad_groups_are_refused_by_name(node):
    for arguments, complaint in [
        (([],), "one or more"),
        (([{}],), "must ask for something"),
        (([{"CPU": -1}],), "not negative"),
        (([{"CPU": 1}], "TIGHT"), "strategy must be"),
        (([{"CPU": 1}], "PACK", "", "detached"), "lifetime must be"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            placement_group(*arguments)
    with pytest.raises(ValueError, match="has 1 bundles"):
        Holder.options(**inside(placement_group([{"CPU": 1}]), 1))


@pytest.mark.parametrize(
    ("strategy", "cpus", "sites"),
    [
        ("PACK", [1, 2], "bb"),
        ("PACK", [2, 3], "ab"),
        ("STRICT_PACK", [2, 2], None),
        ("SPREAD", [1, 1, 1], "aba"),
        ("STRICT_SPREAD", [1, 3], "ab"),
        ("STRICT_SPREAD", [1, 1, 1], None),
    ],
)
def test_bundles_are_laid_out_by_their_strategy(strategy, cpus, sites):
    rooms = {"a": Capacity({"CPU": 2 * UNIT}), "b": Capacity({"CPU": 3 * UNIT})}
    bundles = {index: ResourceRequest(count * UNIT, for_life=True) for index, count in enumerate(cpus)}
    assert lay_out(bundles, strategy, rooms, [], 0) == (sites and dict(enumerate(sites)))
