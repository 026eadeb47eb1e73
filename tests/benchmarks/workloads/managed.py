"""Workflows started from a script, which run under the manager."""

from definitions import failures, plain_sequence, relay, sequence
from measuring import duration, expect, in_turn, main
from samples import sample

import actorflow as af
from actorflow import workflow


@af.remote
async def increment(value):
    return value + 1


@af.remote
async def count(*values):
    return len(values)


def lone_run(steps):
    return steps / duration(lambda: workflow.run(sequence.bind(steps)))


def many_runs(runs, steps):
    return runs * steps / duration(lambda: af.get([workflow.run_async(sequence.bind(steps)) for _ in range(runs)]))


def short_runs(runs, steps):
    return in_turn(runs, lambda: workflow.run(sequence.bind(steps)))


def step_values(name):
    value, steps = sample(name)
    return steps / duration(lambda: workflow.run(relay.bind(value, steps)))


def plain_steps(steps):
    return steps / duration(lambda: workflow.run(plain_sequence.bind(steps)))


def failing_steps(steps):
    return steps / duration(lambda: workflow.run(failures.bind(steps)))


def wide_graph(size):
    return microseconds_per_node(count.bind(*[increment.bind(index) for index in range(size)]), size)


def deep_graph(size):
    graph = 0
    for _ in range(size):
        graph = increment.bind(graph)
    return microseconds_per_node(graph, size)


def microseconds_per_node(graph, size):
    return duration(lambda: expect(workflow.run(graph), size), rounds=3) / size * 1e6


if __name__ == "__main__":
    main(globals())
