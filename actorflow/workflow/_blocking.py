"""The functions for scripts, with the names that Ray Workflows gave them."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any, TypeVar

from actorflow._api.core import get
from actorflow._execution.waiting import answer
from actorflow._format.errors import hide_frames
from actorflow._model import options as opts
from actorflow._model import runtime
from actorflow._model.calls import Call, ask
from actorflow._model.graph import Bound
from actorflow._model.objects import NONE, Failure, ObjectRef, pack, unpack
from actorflow._node.node import LocalNode
from actorflow._store.records import Finish, Limits, RunInfo, Search, Status
from actorflow.exceptions import WorkflowConflictError, WorkflowExecutionError, WorkflowNotFoundError
from actorflow.workflow._bridge import blocking, load_runs
from actorflow.workflow._definition import run_options
from actorflow.workflow._graphs import request_for
from actorflow.workflow._handle import error_from, statuses
from actorflow.workflow._replay.answers import Answers, Steps, answers
from actorflow.workflow._requests import Request
from actorflow.workflow._stored import as_payload, block_for_values, decode, freeze

T = TypeVar("T")
_CANCEL_PATIENCE = 10.0
log = logging.getLogger("actorflow")


def _error_of(finish: Finish) -> Exception | None:
    error = error_from(finish)
    if error and finish.status == "FAILED":
        error, cause = WorkflowExecutionError(finish.id, f"failed: {type(error).__name__}: {str(error)[:1000]}"), error
        error.__cause__ = cause
    return error


def _value_of(finish: Finish) -> Any:
    if error := _error_of(finish):
        raise error
    return decode(finish.result)


class _Awaited:
    """Stands as the home of a run's ref, so that the run is watched only once somebody waits for the ref."""

    def __init__(self, node: LocalNode, workflow_id: str, request: tuple[Any, ...]) -> None:
        self._node, self._id, self._request = node, workflow_id, request
        self._watching = False

    def watch(self, ref: ObjectRef[Any]) -> None:
        if self._node.refusal:
            ref._settle(self._node.refusal)
        elif not self._watching:
            self._watching = True
            self._node.post(lambda: self._node.spawn(self._fill(ref)))

    async def _fill(self, ref: ObjectRef[Any]) -> None:
        method, *args = self._request
        try:
            finish = await getattr(await load_runs(self._node), method)(self._id, *args)
            error = _error_of(finish)
            ref._settle(Failure.of(error) if error else as_payload(finish.result))
        except Exception as error:
            ref._settle(Failure.of(error))
        finally:
            if ref._outcome is None and self._node.refusal:
                ref._settle(self._node.refusal)

    def submit(self, request: Call) -> None:
        self._node.spawn(self._serve(request))

    async def _serve(self, request: Call) -> None:
        """`af.cancel` cancels the run. Anything else only wants to know that the ref is up to date."""
        try:
            runs = await load_runs(self._node)
            if request.spec.name == "_cancel":
                await runs.cancel(self._id, unpack(request.args)[0][0])
            elif request.about and self._request[0] == "finish" and (await runs.row(self._id)).ended_at:
                await request.about._done()
        finally:
            request.settle(NONE)


def _make_ref(node: LocalNode, call: Call | None, workflow_id: str, request: tuple[Any, ...]) -> ObjectRef[Any]:
    ref: ObjectRef[Any] = ObjectRef()
    ref._owner = _Awaited(node, workflow_id, request)  # type: ignore[assignment]
    return ref


def _ref(workflow_id: str, *request: Any) -> ObjectRef[Any]:
    if isinstance(node := runtime.current(), LocalNode):
        return _make_ref(node, None, workflow_id, request)
    return answer(ask(None, _make_ref, workflow_id, request))  # type: ignore[no-any-return]


def _id(workflow_id: str) -> str:
    return opts.text("workflow_id", workflow_id)


def _request(node: Bound[Any], workflow_id: str | None, metadata: dict[str, Any] | None) -> Request:
    return request_for(node, run_options({"workflow_id": workflow_id, "metadata": metadata}))


def init(*, max_running_workflows: int | None = None, max_pending_workflows: int | None = None) -> None:
    """Limit how many of the runs started from here go at once, and how many may wait. -1 or None is no limit.

    A start past both limits raises `queue.Full`. Calling this is optional.
    """
    given = {"max_running_workflows": max_running_workflows, "max_pending_workflows": max_pending_workflows}
    running, pending = (None if value in (None, -1) else opts.whole(0)(name, value) for name, value in given.items())
    if running == 0:
        raise ValueError("max_running_workflows must be at least 1, or -1 for no limit")
    limits = Limits("max_running_workflows", running, max_pending=pending) if running else None
    blocking("init", "workflow.Queue(...)", "set_default_queue", limits)


def run(
    node: Bound[T],
    *,
    workflow_id: str | None = None,
    metadata: dict[str, Any] | None = None,
    keep: Steps = (),
    rerun: Steps = (),
) -> T:
    """Run a graph durably and wait for its result.

    A failed or blocked run of this id goes on with the code just given, and with `keep` and `rerun` as for `resume`.
    """
    runtime.refuse_on_loop("workflow.run()", "await my_workflow(...)")
    request = _request(node, workflow_id, metadata)
    try:
        return _value_of(blocking("run", "", "run", request, answers(False, keep, rerun, strict=False)))  # type: ignore[no-any-return]
    except Exception as error:
        hide_frames(error)
        raise


def run_async(
    node: Bound[T],
    *,
    workflow_id: str | None = None,
    metadata: dict[str, Any] | None = None,
    keep: Steps = (),
    rerun: Steps = (),
) -> ObjectRef[T]:
    """Start a graph, and give a ref to its result once the start is on disk. It goes on after this script exits."""
    runtime.refuse_on_loop("workflow.run_async()", "await my_workflow.start(...)")
    request = _request(node, workflow_id, metadata)
    started, key = blocking("run_async", "", "start", request, answers(False, keep, rerun, strict=False))
    return _ref(started, "finish", key, None)


def _resume(workflow_id: str, given: Answers) -> ObjectRef[Any]:
    key = blocking("resume", "await workflow.handle(id).resume()", "resume", _id(workflow_id), given)
    return _ref(workflow_id, "finish", key, None)


def resume_async(
    workflow_id: str, *, retry_failed: bool = False, keep: Steps = (), rerun: Steps = ()
) -> ObjectRef[Any]:
    """Go on from the last completed step, and give a ref to the result. The options are those of `Run.resume`."""
    return _resume(workflow_id, answers(retry_failed, keep, rerun))


def resume(workflow_id: str, *, retry_failed: bool = False, keep: Steps = (), rerun: Steps = ()) -> Any:
    """Go on from the last completed step, and wait for the result. The options are those of `Run.resume`."""
    return get(resume_async(workflow_id, retry_failed=retry_failed, keep=keep, rerun=rerun))


def resume_all(
    include_failed: bool = False, *, keep: Steps = (), rerun: Steps = ()
) -> list[tuple[str, ObjectRef[Any]]]:
    """Resume every RESUMABLE run, and if asked every failed one. Gives their ids and refs.

    A run that cannot go on, or has a question that `keep` and `rerun` leave open, is logged and left as it is.
    """
    resumed, given = [], answers(False, keep, rerun, strict=False)
    for workflow_id, _ in list_all([Status.RESUMABLE, *[Status.FAILED] * include_failed]):
        try:
            resumed.append((workflow_id, _resume(workflow_id, given)))
        except (WorkflowConflictError, WorkflowNotFoundError) as error:
            log.warning("%s", error)
    return resumed


def get_output_async(workflow_id: str, *, task_id: str | None = None) -> ObjectRef[Any]:
    """A ref to the result of a run, or of one of its steps."""
    row = blocking("get_output", "await workflow.handle(id).result()", "row", _id(workflow_id))
    return _ref(workflow_id, *(("finish", row.key, None) if task_id is None else ("step_outcome", task_id)))


def get_output(workflow_id: str, *, task_id: str | None = None) -> Any:
    """Wait for the result of a run, or of one of its steps."""
    return get(get_output_async(workflow_id, task_id=task_id))


def _info(name: str, workflow_id: str) -> RunInfo:
    return blocking(name, "await workflow.handle(id).info()", "info", _id(workflow_id))  # type: ignore[no-any-return]


def get_status(workflow_id: str) -> Status:
    """How a run stands now."""
    return _info("get_status", workflow_id).status


def get_metadata(workflow_id: str, task_id: str | None = None) -> dict[str, Any]:
    """`user_metadata` and `stats` (`start_time`, `end_time`) of a run, with its `status`, or of one of its steps."""
    info: Any = _info("get_metadata", workflow_id)
    if task_id is not None:
        steps = [step for step in blocking("get_metadata", "", "steps", workflow_id) if not step.superseded]
        stem, _, number = task_id.rpartition("_")  # The second step of a name is `name_1`, and so on.
        named = [step for step in steps if step.name == task_id]
        later = [step for step in steps if step.name == stem][int(number) :] if number.isdecimal() else []
        if not (info := next(iter(named + later), None)):
            raise ValueError(f"workflow {workflow_id!r} has recorded no step with the task_id {task_id!r}")
    times = {"start_time": info.started_at, "end_time": info.ended_at}
    stats = {name: time.timestamp() for name, time in times.items() if time}
    return {"status": info.status, "user_metadata": info.metadata, "stats": stats}


def list_all(status_filter: str | Iterable[str] | None = None) -> list[tuple[str, Status]]:
    """The id and status of every run, oldest first."""
    found = blocking("list_all", "await workflow.find()", "find", Search(statuses(status_filter)))
    return [(info.id, info.status) for info in reversed(found)]


def cancel(workflow_id: str) -> None:
    """Cancel a run, and wait up to ten seconds for it to clean up and end."""
    instead = "await workflow.handle(id).cancel()"
    blocking("cancel", instead, "cancel_and_wait", _id(workflow_id), False, _CANCEL_PATIENCE)


def delete(workflow_id: str) -> None:
    """Remove a run that nothing is carrying on."""
    blocking("delete", "await workflow.handle(id).delete()", "delete", _id(workflow_id))


def send(workflow_id: str, topic: str, value: Any = None, key: str | None = None) -> bool:
    """Keep a message for the run's next `receive` on `topic`. True once stored; false if `key` was sent before."""
    runtime.refuse_on_loop("workflow.send()", "await workflow.handle(id).send(topic, value)")
    what = f"the message on {topic!r}"
    block_for_values(getattr(packed := pack(value, what), "refs", ()))
    payload = freeze(packed, what)
    key = None if key is None else opts.text("key", key)
    return blocking("send", "", "send", _id(workflow_id), opts.text("topic", topic), payload, key)  # type: ignore[no-any-return]
