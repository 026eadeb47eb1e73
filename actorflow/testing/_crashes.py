"""Running a workflow so that its body hears of each commit only by replaying the log."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable
from typing import Any

from actorflow._format.fingerprint import fingerprint
from actorflow._model.calls import Call
from actorflow._node.node import LocalNode
from actorflow._store.queries.history import Loaded
from actorflow._store.queries.runs import Blockage
from actorflow._store.records import ENDED, Event, EventKind, RunRow
from actorflow.testing._clock import Clock, clock_of, is_running
from actorflow.workflow._definition import Workflow
from actorflow.workflow._engine.execution import Execution
from actorflow.workflow._handle import Run
from actorflow.workflow._replay.body import Restart, Returned

MAX_CRASHES = 2000
ENDINGS = 4  # How often a whole log is replayed, to see that it ends the same way.
GRACE = 2.0  # For the steps that run beside the one that committed. Those that take longer run again.
_ADVICE = "Use workflow.now(), workflow.random() and workflow.uuid4() in a body, and read anything else in a step"


class _Saboteur:
    """While it is entered, every run that the engine loads is unloaded at its first commit."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._engine = clock, clock.engine
        self.crashes = 0
        self.fault: asyncio.Future[str | None] = clock.node.loop.create_future()
        self._unwritten: dict[Execution, int] = {}  # The doomed ones, and how many of their facts were withheld.
        self._recorded: set[tuple[object, ...]] = set()
        self._endings: dict[tuple[int, int], list[tuple[bytes, str]]] = {}

    def __enter__(self) -> _Saboteur:
        engine = self._engine
        if "load" in vars(engine):
            raise RuntimeError("crash_at_every_step is already running on this node; await one after the other")
        vars(engine).update(load=functools.partial(self._load, engine.load))
        vars(engine).update(block=functools.partial(self._block, engine.block))
        return self

    def __exit__(self, *_: object) -> None:
        del vars(self._engine)["load"], vars(self._engine)["block"]

    def fail(self, why: str) -> None:
        if not self.fault.done():
            self.fault.set_result(why)

    def _block(self, block: Callable[..., None], row: RunRow, blockage: Blockage, retry: bool) -> None:
        self.fail(f"{row.name} is BLOCKED after {self.crashes} replays: {blockage.error}")
        block(row, blockage, retry)

    def _load(self, load: Callable[..., None], loaded: Loaded, *args: Any, **kwargs: Any) -> None:
        load(loaded, *args, **kwargs)
        if execution := self._engine.executions.get(loaded.row.key):
            vars(execution).update(
                _recorded=functools.partial(self._committed, execution, execution._recorded),
                _end=functools.partial(self._ending, execution, execution._end),
            )

    def _committed(self, execution: Execution, tell: Callable[..., None], fact: Event, then: Any, written: Any) -> None:
        # A step that runs at most once is let run: a crash before it does is no fault of the body's.
        runs_once = fact.kind == EventKind.BEGIN and then is not None
        if written is not True or (runs_once and execution not in self._unwritten):
            return tell(fact, then, written)
        if runs_once and not execution.closed:
            then()
        elif fact.kind in (EventKind.RESULT, EventKind.ERROR):
            step = (execution.row.key, execution.row.generation, fact.name, fact.fingerprint, fact.repeat)
            if step in self._recorded:
                self.fail(f"{execution.row.name} ran the step {fact.name} again after its outcome was recorded")
            self._recorded.add(step)
        return self._doom(execution)

    def _ending(self, execution: Execution, end: Callable[[], None]) -> None:
        row, outcome = execution.row, execution.body.outcome
        endings = self._endings.setdefault((row.key, row.generation), [])
        if execution in self._unwritten:
            return None
        if (
            self.fault.done()
            or len(endings) == ENDINGS
            or isinstance(outcome, Restart)
            or not (ending := _summary(outcome))
        ):
            return end()
        endings.append(ending)
        if ending[0] != endings[0][0]:
            self.fail(f"{row.name} does not replay: it {endings[0][1]}, and on the same history {ending[1]}. {_ADVICE}")
        execution.in_flight += 1
        return self._doom(execution)

    def _doom(self, execution: Execution) -> None:
        if execution not in self._unwritten:
            self._clock.node.spawn(self._crash(execution))
        self._unwritten[execution] = self._unwritten.get(execution, 0) + 1

    async def _crash(self, execution: Execution) -> None:
        deadline = time.monotonic() + GRACE
        while execution.in_flight > self._unwritten[execution] or (
            _has_steps(execution) and time.monotonic() < deadline
        ):
            await asyncio.sleep(0.001)
        self.crashes += 1
        if self.crashes > MAX_CRASHES:
            self.fail(f"{execution.row.name} has not ended after {MAX_CRASHES} replays; give it less to do")
        if not execution.closed:
            execution.hand_back()


def _has_steps(execution: Execution) -> bool:
    if execution.body.outcome is not None:
        return False
    working = execution.actions.working
    return any(task or (type(step.action) is Call and is_running(step.action)) for step, task in working.items())


def _summary(outcome: object) -> tuple[bytes, str] | None:
    """What to compare of an ending, and how to say it."""
    if not isinstance(outcome, Returned):
        return type(outcome).__qualname__.encode(), f"raised {outcome!r:.200}"
    try:
        return fingerprint(outcome.value), f"returned {outcome.value!r:.200}"
    except Exception:  # The run fails with the reason.
        return None


async def _drive(clock: Clock, run: Run[Any], messages: dict[str, Any]) -> str | None:
    """Gives the reason if the run cannot end."""
    for _ in range(MAX_CRASHES):
        due = await clock.settle(schedules=False)
        if (info := await run.info()).status in (*ENDED, "BLOCKED"):
            return None
        if messages:
            await run.send(topic := next(iter(messages)), messages.pop(topic))
        elif due < float("inf"):
            await clock.jump(max(due - clock.store.now(), 0))
        else:
            break
    loaded = next((item for item in clock.engine.executions.values() if item.row.id == run.id), None)
    wanted = loaded.waiting_for() if loaded else info.waiting_for
    return f"{info.name} cannot end: it waits for {wanted!r}. Give what it receives as messages="


async def crash_throughout(
    node: LocalNode, flow: Workflow[..., Any], args: Any, kwargs: Any, messages: dict[str, Any]
) -> Any:
    clock = await clock_of(node)
    with _Saboteur(clock) as saboteur:
        run = await flow.start(*args, **kwargs)
        driving: asyncio.Future[str | None] = asyncio.ensure_future(_drive(clock, run, messages))
        try:
            await asyncio.wait([driving, saboteur.fault], return_when=asyncio.FIRST_COMPLETED)
        finally:
            driving.cancel()
    if fault := (saboteur.fault if saboteur.fault.done() else driving).result():
        await run.kill()
        raise AssertionError(fault)
    return await run.result()
