"""Where the calling code runs, and what the nodes have."""

from __future__ import annotations

import os
import socket
from collections import Counter
from typing import TYPE_CHECKING, Any

from actorflow._api.handles import ActorHandle
from actorflow._execution import waiting
from actorflow._model import runtime
from actorflow._model.calls import Call, ask, service_call
from actorflow._node.actors import Actor

if TYPE_CHECKING:
    from collections.abc import Callable

    from actorflow._node.node import LocalNode


def inquire(service: Callable[..., Any]) -> Any:
    """The answer of a service that needs no waiting, from any thread or process."""
    node: Any = runtime.current()
    if not node.on_own_loop():
        return waiting.answer(ask(None, service))
    request = service_call(service)
    if isinstance(within := runtime.scope.get(), Call):
        request.parent, request.caller = within, within.actor
    return service(node, request)


def describe_node(node: LocalNode) -> dict[str, Any]:
    scheduler = node.dispatcher.scheduler
    return {
        "NodeID": node.site_id,
        "Alive": True,
        "NodeManagerHostname": socket.gethostname(),
        "NodeManagerAddress": "127.0.0.1",
        "Pid": os.getpid(),
        "Resources": scheduler.totals(),
        "Available": scheduler.available(),
    }


def _nodes(node: LocalNode, request: Call) -> list[dict[str, Any]]:
    return node.placer.remote_nodes.nodes() if node.placer.remote_nodes else [describe_node(node)]


def _look(node: LocalNode, request: Call) -> Any:
    return node.placer.remote_nodes and node.placer.remote_nodes.look()


def nodes() -> list[dict[str, Any]]:
    """One dict for each live node, with `NodeID`, `Alive`, `NodeManagerHostname`, `Resources` and `Available`."""
    if not runtime.current().on_own_loop():
        waiting.answer(ask(None, _look))
    return list(inquire(_nodes))


def _total(field: str) -> dict[str, float]:
    total: Counter[str] = Counter()
    for node in nodes():
        total.update(node[field])
    return dict(total)


def cluster_resources() -> dict[str, float]:
    """What the nodes have in all."""
    return _total("Resources")


def available_resources() -> dict[str, float]:
    """What this job has not reserved just now."""
    return _total("Available")


def _caller(node: LocalNode, request: Call) -> dict[str, Any]:
    allocation, call = node.allocation_of(request), request.parent
    facts: dict[str, Any] = {
        "gpus": list(allocation.gpus if allocation else ()),
        "resources": allocation and allocation.needs.amounts(),
    }
    facts["task"] = call and call.ref.hex()
    if isinstance(actor := request.caller, Actor):
        options = actor.options
        facts |= {"actor": actor.id, "name": options.name, "restarts": actor.restarts}
        facts["handle"] = ActorHandle(actor.token(), options.interface, options.name, options.namespace)
    return facts


def get_gpu_ids() -> list[int | str]:
    """The GPUs that the calling task or actor was given."""
    return [int(name) if name.isdigit() else name for name in inquire(_caller)["gpus"]]


class RuntimeContext:
    """The ids of the calling code's node, job, task and actor, as text. Those that do not apply are None."""

    def get_node_id(self) -> str:
        return runtime.current().site_id

    def get_job_id(self) -> str:
        return runtime.current().job.id

    def get_task_id(self) -> str | None:
        return inquire(_caller).get("task")  # type: ignore[no-any-return]

    def get_actor_id(self) -> str | None:
        return inquire(_caller).get("actor")  # type: ignore[no-any-return]

    def get_actor_name(self) -> str | None:
        return inquire(_caller).get("name")  # type: ignore[no-any-return]

    def get_assigned_resources(self) -> dict[str, float]:
        return inquire(_caller)["resources"] or {}

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        return {"GPU": inquire(_caller)["gpus"]}

    node_id, job_id = property(get_node_id), property(get_job_id)
    task_id, actor_id = property(get_task_id), property(get_actor_id)

    @property
    def namespace(self) -> str:
        job = runtime.current().job
        return job.namespace or job.id

    @property
    def was_current_actor_reconstructed(self) -> bool:
        return bool(inquire(_caller).get("restarts"))

    @property
    def current_actor(self) -> ActorHandle[Any]:
        """The calling actor's own handle. An actor that keeps it lives until it is killed."""
        if (handle := inquire(_caller).get("handle")) is None:
            raise RuntimeError("current_actor can only be used by an actor")
        return handle  # type: ignore[no-any-return]


def get_runtime_context() -> RuntimeContext:
    """Where the calling code runs."""
    return RuntimeContext()
