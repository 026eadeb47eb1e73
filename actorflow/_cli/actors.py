"""`actorflow actor ...`"""

from __future__ import annotations

from actorflow._cli import common
from actorflow._cli.common import Json, Storage

app = common.group("See the actors of a store's nodes.")


@app.command("list")
def list_actors(as_json: Json = False, storage: Storage = None) -> None:
    """List the live actors of the nodes that use the store: detached actors, and those of a cluster."""
    with common.reader(storage):
        from actorflow._cluster.survey import actors, durable_classes

        found, durable = common.ask(actors), common.ask(durable_classes)
        if as_json:
            return common.print_json(found)
        fields = ("name", "namespace", "class", "state", "lifetime", "pid", "restarts", "pending", "node")
        if found:
            common.print_table(
                [field.upper() for field in fields], ([actor[field] for field in fields] for actor in found)
            )
        if durable:
            print(end="\n" * bool(found))
            common.print_table(("DURABLE CLASS", "KEYS", "LOADED"), durable)
        if not (found or durable):
            print("No actors.")
    return None
