"""Which nodes are alive, what a dead one leaves behind, and the names of actors."""

from __future__ import annotations

import fcntl
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy import delete, literal, select, tuple_, update

from actorflow._store import location
from actorflow._store.driver.sql import Float, Insert, Int, Statement, Str, Strs, Tx
from actorflow._store.records import NodeRow, Topic
from actorflow._store.schema import actor_calls, actors, names, nodes, runs, settings

_STOPPING = "stopping "  # With a node's id, the name of a row among the store's settings.


def lock_path(url: str, node_id: str, create: bool = False) -> Path:
    return location.side_folder(url, "nodes", create=create) / f"{node_id}.lock"


def _holds_lock(url: str, node_id: str) -> bool | None:
    """None if this machine has no lock file for the node."""
    try:
        with open(lock_path(url, node_id), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return None
    except BlockingIOError:
        return True
    return False


@Statement
def _join(
    insert: Insert, id: Str, role: Str, host: Str, pid: Int, started_at: Float, details: Str, lease: Float
) -> Any:
    values = {"role": role, "host": host, "pid": pid, "started_at": started_at, "details": details, "lease": lease}
    return insert(nodes).values(id=id, **values).on_conflict_do_update(index_elements=["id"], set_=values)


def join(tx: Tx, node: NodeRow) -> None:
    tx.run(_join, *node[:-1], json.dumps(node.details), tx.now + tx.database.lease)
    tx.topics |= Topic.NODES


@Statement
def _describe(id: Str, details: Str) -> Any:
    return update(nodes).where(nodes.c.id == id).values(details=details)


def describe(tx: Tx, node: NodeRow) -> None:
    tx.run(_describe, node.id, json.dumps(node.details))
    tx.topics |= Topic.NODES


@Statement
def _renew(id: Str, lease: Float) -> Any:
    return update(nodes).where(nodes.c.id == id).values(lease=lease)


def renew(tx: Tx, node_id: str) -> bool:
    """False if the node has been taken for dead."""
    return tx.run(_renew, node_id, tx.now + tx.database.lease) == 1


@Statement
def _all() -> Any:
    c = nodes.c
    return select(c.id, c.role, c.host, c.pid, c.started_at, c.details, c.lease).order_by(c.started_at)


def list_nodes(tx: Tx) -> tuple[list[NodeRow], dict[str, bool]]:
    """The live nodes; and the ids of the dead, with whether that is certain or only a lapsed lease."""
    live, dead = [], {}
    for *fields, details, lease in tx.all(_all):
        node = NodeRow(*fields, json.loads(details))  # type: ignore[call-arg]
        locked = _holds_lock(tx.database.url, node.id)
        if locked is False or (locked is None and not tx.database.leases):
            tx.database.require_present()  # Or else all the locks went with it.
            dead[node.id] = True
        elif tx.database.leases and lease < tx.now:
            dead[node.id] = False
        else:
            live.append(node)
    return live, dead


@Statement
def _note_stop(insert: Insert, ids: Strs) -> Any:
    rows = select(literal(_STOPPING) + nodes.c.id, literal("")).where(nodes.c.id.in_(ids))
    return insert(settings).from_select(["name", "value"], rows).on_conflict_do_nothing()


def note_stop(tx: Tx, node_ids: list[str]) -> None:
    """Say that these nodes were told to stop, so that however they end, it does not count against their work."""
    tx.run(_note_stop, node_ids)


@Statement
def _take_note(name: Str) -> Any:
    return delete(settings).where(settings.c.name == name)


def _was_told_to_stop(tx: Tx, node_id: str) -> bool:
    """A node that has no time for a commit says so by writing in its lock file."""
    if tx.run(_take_note, _STOPPING + node_id):
        return True
    with suppress(OSError):
        return lock_path(tx.database.url, node_id).stat().st_size > 0
    return False


@Statement
def _seize(id: Str, before: Float) -> Any:
    return select(nodes.c.id).where(nodes.c.id == id, nodes.c.lease < before).with_for_update()


@Statement
def _free_runs(id: Str, now: Float, died: Int) -> Any:
    values = {
        "owner": None,
        "epoch": runs.c.epoch + 1,
        "wake_at": now,
        "running": None,
        "crashes": runs.c.crashes + died,
    }
    return update(runs).where(runs.c.owner == id).values(values)


@Statement
def _refund_tries(id: Str) -> Any:
    calls, owned = actor_calls.c, select(actors.c.kind, actors.c.key).where(actors.c.owner == id)
    interrupted = (tuple_(calls.kind, calls.key).in_(owned), calls.due_at.is_not(None), calls.tries > 0)
    return update(actor_calls).where(*interrupted).values(tries=calls.tries - 1)


@Statement
def _free_actors(id: Str) -> Any:
    return update(actors).where(actors.c.owner == id).values(owner=None, epoch=actors.c.epoch + 1)


@Statement
def _free_names(id: Str) -> Any:
    return delete(names).where(names.c.node == id)


@Statement
def _remove(id: Str) -> Any:
    return delete(nodes).where(nodes.c.id == id)


def release_node(tx: Tx, node_id: str, certain: bool, died: bool) -> None:
    """Hand back all that a node owned. Unless its end is `certain`, only if its lease has still not been renewed.

    If it `died` without having been told to stop, that counts against its runs and its durable actors' calls.
    """
    if tx.one(_seize, node_id, tx.now + 1e9 * certain):
        crashed = not _was_told_to_stop(tx, node_id) and died
        tx.run(_free_runs, node_id, tx.now, int(crashed))
        if not crashed:
            tx.run(_refund_tries, node_id)
        for statement in (_free_actors, _free_names, _remove):
            tx.run(statement, node_id)
        tx.topics |= Topic.WORK | Topic.NODES | Topic.CALLS | Topic.RUNS


@Statement
def _take_name(insert: Insert, namespace: Str, name: Str, node: Str) -> Any:
    return insert(names).values(namespace=namespace, name=name, node=node).on_conflict_do_nothing()


@Statement
def _holder(namespace: Str, name: Str) -> Any:
    return select(names.c.node).where(names.c.namespace == namespace, names.c.name == name)


@Statement
def _drop_name(namespace: Str, name: Str, node: Str) -> Any:
    return delete(names).where(names.c.namespace == namespace, names.c.name == name, names.c.node == node)


def holder(tx: Tx, namespace: str, name: str) -> NodeRow | None:
    """The live node that has an actor of this name."""
    ids = tx.column(_holder, namespace, name)
    return next((node for node in list_nodes(tx)[0] if node.id in ids), None) if ids else None


def take_name(tx: Tx, namespace: str, name: str, node_id: str) -> bool:
    for other in tx.column(_holder, namespace, name):
        if list_nodes(tx)[1].get(other):
            tx.run(_drop_name, namespace, name, other)
    tx.run(_take_name, namespace, name, node_id)
    return tx.column(_holder, namespace, name) == [node_id]


def drop_name(tx: Tx, namespace: str, name: str, node_id: str) -> None:
    tx.run(_drop_name, namespace, name, node_id)
