"""`Run`, the handle of one run, and finding runs."""

from __future__ import annotations

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Iterable
from datetime import date, datetime, timedelta
from typing import Any, Generic, NamedTuple, TypeVar

from actorflow._format.errors import hide_frames
from actorflow._model import options as opts
from actorflow._model import runtime
from actorflow._model.objects import pack
from actorflow._store.records import Finish, RunInfo, Search, Status, StepInfo, metadata_text
from actorflow.exceptions import (
    GetTimeoutError,
    SerializationError,
    TaskError,
    WorkflowBlockedError,
    WorkflowCancellationError,
)
from actorflow.workflow._bridge import anywhere, on_node, step_spec
from actorflow.workflow._replay.answers import Steps, answers
from actorflow.workflow._replay.body import Body
from actorflow.workflow._replay.comparing import Asked
from actorflow.workflow._stored import decode, frozen

R_co = TypeVar("R_co", covariant=True)


class Item(NamedTuple):
    """One item of a stream. An item with a higher `attempt` voids the earlier items of its `step_key`."""

    offset: int
    value: Any
    step_key: str | None
    attempt: int


class AwaitRun(NamedTuple):
    workflow_id: str


def error_from(finish: Finish) -> Exception | None:
    if finish.status == "FAILED":
        try:
            return decode(finish.result)  # type: ignore[no-any-return]
        except SerializationError:
            return TaskError("Exception", finish.error or "", finish.error or "")
    if finish.status == "CANCELED":
        return WorkflowCancellationError(finish.id, f"has no result: {finish.error or 'it was cancelled'}")
    if finish.status != "SUCCESSFUL":
        return WorkflowBlockedError(finish.id, f"is {finish.status}: {finish.error}")
    return None


def value_from(finish: Finish) -> Any:
    if error := error_from(finish):
        raise error
    return decode(finish.result)


async def _within(timeout: opts.Duration | None, waiting: Any, late: str) -> Any:
    if timeout is None:
        return await waiting
    try:
        async with asyncio.timeout(limit := opts.optional_seconds("timeout", timeout)) as scope:
            return await waiting
    except TimeoutError:
        if scope.expired():
            raise GetTimeoutError(f"{late} after {limit:g} s") from None
        raise


async def _send_once(workflow_id: str, topic: str, value: Any, key: str | None) -> bool:
    """As a step, which sends once however often it is run."""
    tag: Any = getattr(runtime.scope.get(), "tag", None)
    return await Run[Any](workflow_id).send(topic, value, key or tag.step_key) or key is None


async def _get_value(workflow_id: str, key: str) -> Any:
    return decode(await on_node("published", workflow_id, key))


class Run(Generic[R_co]):
    """A run, by its id. In the body of another workflow, each call is a recorded step."""

    def __init__(self, workflow_id: str, key: int | None = None) -> None:
        self.id, self._key = workflow_id, key

    async def result(self, timeout: opts.Duration | None = None) -> R_co:
        """Wait for the result, or raise the run's own error. Giving up does not touch the run."""
        late = f"workflow {self.id!r} has not ended"
        if isinstance(body := runtime.scope.get(), Body):
            asked = Asked("Run.result", (self.id,), {}, fingerprint=b"" if body.row.format else self.id.encode())
            return await _within(timeout, body.call(asked, AwaitRun(self.id)), late)  # type: ignore[no-any-return]
        try:
            # A run that has ended gives its result even with no time to spare.
            finish = await on_node("finish", self.id, self._key, opts.optional_seconds("timeout", timeout))
            return value_from(finish)  # type: ignore[no-any-return]
        except Exception as error:
            hide_frames(error)
            raise

    async def info(self) -> RunInfo:
        return await anywhere("info", self.id)  # type: ignore[no-any-return]

    async def status(self) -> Status:
        return (await self.info()).status

    async def steps(self) -> list[StepInfo]:
        """The recorded steps in the order in which they ended, then those that are running.

        Those of before a resume are among them. The ones that it did not keep are `superseded`.
        """
        return await anywhere("steps", self.id)  # type: ignore[no-any-return]

    async def send(self, topic: str, value: Any = None, key: str | None = None) -> bool:
        """Keep a message for the run's next `receive` on `topic`. True once stored; false if `key` was sent before."""
        opts.text("topic", topic)
        key = None if key is None else opts.text("key", key)
        if isinstance(body := runtime.scope.get(), Body):
            return await body.step(step_spec("Run.send", _send_once), (self.id, topic, value, key), {})  # type: ignore[no-any-return]
        what = f"the message on {topic!r}"
        return await on_node("send", self.id, topic, await frozen(pack(value, what), what), key)  # type: ignore[no-any-return]

    async def get(self, key: str, timeout: opts.Duration | None = None) -> Any:
        """Wait for the value that the run published under `key`. Raises `KeyError` if it ends without one."""
        opts.text("key", key)
        if isinstance(body := runtime.scope.get(), Body):
            step = body.step(step_spec("Run.get", _get_value), (self.id, key), {})
            return await _within(timeout, step, f"workflow {self.id!r} has not published {key!r}")
        return decode(await on_node("published", self.id, key, opts.optional_seconds("timeout", timeout)))

    async def stream(self, name: str, offset: int = 0) -> AsyncIterator[Item]:
        """What the run and its steps emit under `name`, from `offset` on, until the run ends."""
        opts.text("name", name)
        offset = opts.whole(0)("offset", offset)
        while items := await on_node("items", self.id, name, offset):
            for offset, payload, step_key, attempt in items:
                yield Item(offset, decode(payload), step_key, attempt)
            offset += 1

    async def cancel(self) -> None:
        """Raise `CancelledError` in the body, once. Its clean-up steps still run.

        A failed run is marked as cancelled, so that nothing resumes it. So is a blocked one, with no clean-up; but if
        a saga of its has undo steps pending, this raises `WorkflowConflictError`.
        """
        await anywhere("cancel", self.id, False)

    async def kill(self) -> None:
        """Stop the run and its children now, with no clean-up."""
        await anywhere("cancel", self.id, True)

    async def delete(self) -> None:
        """Remove a run that nothing is carrying on. Its id can then be used again."""
        await anywhere("delete", self.id)

    async def resume(self, retry_failed: bool = False, keep: Steps = (), rerun: Steps = ()) -> Run[R_co]:
        """Go on from the last completed step.

        A failed run tries again the steps whose errors ended it or, with `retry_failed`, every step that failed. If it
        called other steps after such an error, this raises `WorkflowConflictError` until each is named in `keep` or in
        `rerun`. Those take names, indexes of `steps()`, or "all" for all that came after the failure. `rerun` may name
        earlier steps too, and "this" in it is the one call that has blocked the run.
        """
        given = answers(retry_failed, keep, rerun)
        await anywhere("resume", self.id, given if given.named else retry_failed)
        return self

    async def fork(
        self, from_step: int, workflow_id: str | None = None, keep: Steps = (), rerun: Steps = ()
    ) -> Run[R_co]:
        """Start a new run that keeps the results before that index of `steps()`. The other options are `resume`'s."""
        workflow_id = None if workflow_id is None else opts.text("workflow_id", workflow_id)
        given = answers(False, keep, rerun)
        return Run(
            await anywhere(
                "fork", self.id, opts.whole(0)("from_step", from_step), workflow_id, *[given] * bool(given.named)
            )
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self.id,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"Run({self.id!r})"


def new_id() -> str:
    return os.urandom(12).hex()


def handle(workflow_id: str) -> Run[Any]:
    """The `Run` of any id."""
    return Run(opts.text("workflow_id", workflow_id))


def statuses(given: str | Iterable[str] | None) -> list[Status]:
    return [Status(status) for status in ([given] if isinstance(given, str) else given or ())]


def _timestamp(since: datetime | date | opts.Duration) -> float:
    if isinstance(since, date):
        return (since if isinstance(since, datetime) else datetime(since.year, since.month, since.day)).timestamp()
    seconds = opts.seconds("since", since)
    # Nobody asks for the last thirty years, so a number that large is a time since 1970.
    return seconds if seconds > 1e9 and not isinstance(since, timedelta) else time.time() - seconds


def search_for(
    status: Any = None,
    name: Any = None,
    since: Any = None,
    metadata: Any = None,
    waiting_for: Any = None,
    limit: Any = None,
    after: Any = None,
) -> Search:
    return Search(
        statuses(status),
        name and opts.text("name", name),
        None if since is None else _timestamp(since),
        metadata and json.loads(metadata_text(metadata)),
        waiting_for and opts.text("waiting_for", waiting_for),
        None if limit is None else opts.whole(0)("limit", limit),
        after.id if isinstance(after, RunInfo) else after and opts.text("after", after),
    )


async def find(
    *,
    status: str | Iterable[str] | None = None,
    name: str | None = None,
    since: datetime | date | opts.Duration | None = None,
    metadata: dict[str, Any] | None = None,
    waiting_for: str | None = None,
    limit: int | None = 100,
    after: str | RunInfo | None = None,
) -> list[RunInfo]:
    """The runs that fit all that is given, newest first.

    `since` is a time or a duration back from now. `waiting_for` is a topic. For the next page, give the last run of
    this one as `after`. `limit=None` gives all.
    """
    search = search_for(status, name, since, metadata, waiting_for, limit, after)
    return await anywhere("find", search)  # type: ignore[no-any-return]
