import random
from collections import Counter

import pytest

from actorflow._scheduling.scheduler import PATIENCE, UNIT, ResourceRequest, Scheduler

ONE = ResourceRequest(UNIT)


class Job:
    def __init__(self, depth=0):
        self.depth, self.rank, self.ready_queue = depth, 0, None


class Claims:
    def __init__(self, elsewhere=()):
        self.elsewhere, self.held = set(elsewhere), set()

    def take(self, name):
        if name not in self.elsewhere:
            self.held.add(name)
        return name in self.held

    def drop(self, name):
        self.held.discard(name)


def make(cpus, gpus="", max_workers=64, device_locks=None, **other):
    return Scheduler(cpus * UNIT, gpus, {k: v * UNIT for k, v in other.items()}, max_workers, device_locks or Claims())


def add(scheduler, needs=ONE, depth=0, priority=0):
    scheduler.add(job := Job(depth), needs, priority)
    return job


def start_all(scheduler):
    return dict(iter(scheduler.pick, None))


def test_jobs_start_by_priority_then_depth_then_arrival():
    scheduler = make(9)
    low, first, second = add(scheduler, priority=-1), add(scheduler), add(scheduler, ResourceRequest(UNIT // 2))
    deep, urgent = add(scheduler, depth=1), add(scheduler, priority=5)
    assert list(start_all(scheduler)) == [urgent, deep, first, second, low]


def test_fractions_add_up_exactly_and_a_job_that_does_not_fit_is_passed_over():
    scheduler = make(1)
    first, _ = add(scheduler, ResourceRequest(UNIT // 10)), add(scheduler)
    tenths = [add(scheduler, ResourceRequest(UNIT // 10)) for _ in range(10)]
    assert list(start_all(scheduler)) == [first, *tenths[:9]]
    assert scheduler.available() == {}


def test_fractions_of_gpus_are_packed_and_another_nodes_gpu_is_left_alone():
    scheduler = make(0, "abc", device_locks=Claims({"GPU-a"}))
    for units in (UNIT // 2, UNIT // 2, UNIT, UNIT):
        add(scheduler, ResourceRequest(gpu=units))
    assert [allocation.gpus for allocation in start_all(scheduler).values()] == [["b"], ["b"], ["c"]]


def test_a_blocked_job_lends_to_children_at_once_and_to_siblings_only_when_all_is_quiet():
    scheduler = make(1)
    parent, sibling = add(scheduler), add(scheduler)
    scheduler.block(start_all(scheduler)[parent])
    assert not start_all(scheduler)
    child = add(scheduler, depth=1)
    scheduler.release(start_all(scheduler)[child])
    scheduler.tick(0)
    assert not start_all(scheduler)
    scheduler.tick(PATIENCE)
    assert list(start_all(scheduler)) == [sibling]


def test_a_job_takes_its_cpu_back_before_it_goes_on_and_ahead_of_new_jobs():
    scheduler, resumed = make(1), []
    add(scheduler)
    scheduler.block(parent := scheduler.pick()[1])
    add(scheduler, depth=1), add(scheduler, depth=1)
    child = scheduler.pick()[1]
    scheduler.unblock(parent, lambda: resumed.append(True))
    scheduler.resume()
    assert not resumed
    assert not scheduler.more(child, 5)
    scheduler.release(child)
    assert not scheduler.pick()
    scheduler.resume()
    assert resumed


def test_a_lowered_share_holds_jobs_back_but_always_lets_one_run():
    scheduler = make(4)
    scheduler.share = 0
    add(scheduler), add(scheduler)
    assert len(start_all(scheduler)) == 1


SHAPES = [
    ONE,
    ResourceRequest(UNIT // 2),
    ResourceRequest(2 * UNIT),
    ResourceRequest(),
    ResourceRequest(UNIT, gpu=UNIT),
    ResourceRequest(gpu=UNIT // 4),
    ResourceRequest(gpu=2 * UNIT),
    ResourceRequest(UNIT, other=(("disk", UNIT),), in_worker=False),
    ResourceRequest(UNIT, for_life=True),
]


@pytest.mark.parametrize("seed", range(4))
def test_random_events_never_overcommit_lose_a_job_or_leak_a_resource(seed):
    for round_ in range(50):
        play(random.Random(f"{seed}-{round_}"))


def play(rng):
    device_locks = Claims()
    scheduler = make(3, "ab", 4, device_locks, disk=2)
    everything, queued, running, blocked, resuming, now = scheduler.available(), [], [], [], [], 0

    def settle():
        scheduler.resume()
        for job, allocation in start_all(scheduler).items():
            queued.remove(job)
            running.append(allocation)
        held = running + blocked + resuming
        assert sum(allocation.cpu for allocation in running) == scheduler.used <= scheduler.cpus
        assert sum(queue.size for queue in scheduler.queues.values()) == len(queued)
        assert sum(units for allocation in held for _, units in allocation.needs.other) <= 2 * UNIT
        for name in "ab":
            taken = sum(min(allocation.needs.gpu, UNIT) for allocation in held if name in allocation.gpus)
            assert taken == UNIT - scheduler.free_gpus[name] <= UNIT
            assert bool(taken) == (f"GPU-{name}" in device_locks.held)
        workers = Counter(
            allocation.depth for allocation in held if allocation.needs.in_worker and not allocation.needs.for_life
        )
        assert max(workers.values(), default=0) <= 4
        assert held or not queued, "an empty node leaves a job waiting"
        assert running or not resuming, "an idle node leaves a job without its CPU"

    def unblock(allocation):
        def go_on():
            if allocation in resuming:
                resuming.remove(allocation)
                running.append(allocation)

        resuming.append(allocation)
        scheduler.unblock(allocation, go_on)

    def draw(items):
        return items.pop(rng.randrange(len(items)))

    for _ in range(150):
        event = rng.choice(["add", "add", "end", "end", "block", "unblock", "cancel", "deepen", "more", "tick"])
        if event == "add":
            queued.append(add(scheduler, rng.choice(SHAPES), rng.randrange(3), rng.randrange(-1, 2)))
        elif event == "end" and (group := rng.choice([running, running, blocked, resuming])):
            scheduler.release(draw(group))
        elif event == "block" and running:
            blocked.append(draw(running))
            scheduler.block(blocked[-1], rng.random() < 0.3)
        elif event == "unblock" and blocked:
            unblock(draw(blocked))
        elif event == "cancel" and queued:
            scheduler.remove(draw(queued))
        elif event == "deepen" and queued:
            scheduler.deepen(rng.choice(queued), rng.randrange(4))
        elif event == "more" and running:
            for job in scheduler.more(rng.choice(running), 3):
                queued.remove(job)
                if rng.random() < 0.5:  # It is taken back.
                    scheduler.add(job, ONE)
                    queued.append(job)
        elif event == "tick":
            scheduler.tick(now := now + rng.choice([0.05, 3]))
        settle()
    while running or blocked:
        scheduler.release(draw(running)) if running else unblock(draw(blocked))
        settle()
    assert (queued, resuming, device_locks.held, scheduler.available()) == ([], [], set(), everything)
