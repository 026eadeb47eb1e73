"""`actorflow actor ...`"""

from __future__ import annotations

from typing import TYPE_CHECKING

from actorflow._cli import common
from actorflow._cli.common import Json, Storage

if TYPE_CHECKING:
    from actorflow._cluster.survey import LiveActor

app = common.group("See the actors of a store's nodes.")


def _as_json(actor: LiveActor) -> dict[str, object]:
    return {"class" if field == "class_name" else field: value for field, value in actor._asdict().items()}


@app.command("list")
def list_actors(as_json: Json = False, storage: Storage = None) -> None:
    """List the live actors of the nodes that use the store: detached actors, and those of a cluster."""
    with common.reader(storage):
        from actorflow._cluster.survey import actors, durable_classes

        found, durable = common.ask(actors), common.ask(durable_classes)
        if as_json:
            return common.print_json([_as_json(actor) for actor in found])
        if found:
            headings = ("NAME", "NAMESPACE", "CLASS", "STATE", "LIFETIME", "PID", "RESTARTS", "PENDING", "NODE")
            rows = (
                (a.name, a.namespace, a.class_name, a.state, a.lifetime, a.pid, a.restarts, a.pending, a.node)
                for a in found
            )
            common.print_table(headings, rows)
        if durable:
            print(end="\n" * bool(found))
            common.print_table(("DURABLE CLASS", "KEYS", "LOADED"), durable)
        if not (found or durable):
            print("No actors.")
    return None
