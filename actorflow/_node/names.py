"""Creating actors, and finding them by name."""

from __future__ import annotations

import asyncio
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from actorflow._model.calls import Call
from actorflow._model.objects import NONE, Failure, ObjectRef
from actorflow._node.actors import Actor, PendingActor

if TYPE_CHECKING:
    from actorflow._node.node import LocalNode
    from actorflow._transport.peer import Peer

# Where a detached actor's name goes if no namespace is given, so that a later script can find it.
SHARED_NAMESPACE = "default"
Key = tuple[str, str]
Entry = tuple[weakref.ref[ObjectRef[Any]], bytes]  # A token and an interface.


class Found(NamedTuple):
    token: ObjectRef[Any]
    interface: bytes
    namespace: str


class Directory(Protocol):
    """The names and detached actors of the other nodes that share this one's store."""

    async def keeper(self) -> Peer | None:
        """The node that should own this one's detached actors, or None if that is this one."""

    async def find(self, key: Key) -> Found | None: ...

    async def register(self, key: Key | None, detached: bool) -> bool:
        """Make an actor here known to the others. False if one of them has the name."""

    def unregister(self, key: Key) -> None: ...


def _taken(name: str | None) -> ValueError:
    return ValueError(f"an actor named {name!r} already exists; give get_if_exists=True to use that one")


class Names:
    def __init__(self, node: LocalNode) -> None:
        self._node = node
        self._local: dict[Key, Entry] = {}

    def namespaces(self, given: str | None) -> list[str]:
        namespace = given or self._node.job.namespace
        return [namespace] if namespace else [self._node.job.id, SHARED_NAMESPACE]

    def find_here(self, name: str, namespace: str | None) -> Found | None:
        for space in self.namespaces(namespace):
            reference, interface = self._local.get((space, name), (None, b""))
            if token := reference and reference():
                return Found(token, interface, space)
        return None

    async def find(self, name: str, namespace: str | None) -> Found | None:
        found = self.find_here(name, namespace)
        for space in self.namespaces(namespace):
            found = found or await self._node.directory.find((space, name))
        return found

    async def require(self, name: str, namespace: str | None) -> Found:
        if found := await self.find(name, namespace):
            return found
        where = f" in the namespace {namespace!r}" if namespace else ""
        raise ValueError(f"no live actor is named {name!r}{where}")

    def token_to_come(self, name: str, namespace: str | None) -> ObjectRef[Any]:
        """A token that can take calls while its actor is looked for."""
        token: ObjectRef[Any] = ObjectRef()
        detour = token._state = PendingActor(self._node)

        async def look() -> None:
            try:
                self._lead(token, detour, (await self.require(name, namespace)).token)
            except (Exception, asyncio.CancelledError) as error:
                self._fail(token, detour, error)

        self._node.spawn(look())
        return token

    def create(self, request: Call) -> None:
        """Whatever this node alone can tell of the name is settled before this returns."""
        token, options = request.ref, request.spec.options
        name, detached = options.name, options.lifetime == "detached"
        if not name and not detached:
            Actor(self._node, request)
            return
        detour = token._state = PendingActor(self._node)
        if existing := self.find_here(name, options.namespace) if name else None:
            if options.get_if_exists:
                self._lead(token, detour, existing.token)
            else:
                self._fail(token, detour, _taken(name))
            return
        space = self.namespaces(options.namespace)[-1 if detached else 0]
        entry = weakref.ref(token), options.interface
        if name:
            self._local[space, name] = entry
        self._node.spawn(self._announce(request, detour, space, entry))

    async def _announce(self, request: Call, detour: PendingActor, space: str, entry: Entry) -> None:
        token, options, directory = request.ref, request.spec.options, self._node.directory
        name, detached = options.name, options.lifetime == "detached"
        key = (space, name) if name else None

        def drop_name() -> None:
            if key and self._local.get(key) is entry:
                del self._local[key]
                directory.unregister(key)

        try:
            if detached and (keeper := await directory.keeper()):
                if key:
                    del self._local[key]
                request.spec, token._state = request.spec.changed(namespace=space), None
                keeper.submit(request)
                return detour.end()
            registered = await directory.register(key, detached)
            if self._node.refusal:
                raise self._node.refusal.error()
            if registered:
                Actor(self._node, request).on_death = drop_name
                return detour.end()
            drop_name()
            if not options.get_if_exists:
                raise _taken(name)
            return self._lead(token, detour, (await self.require(name or "", space)).token)
        except (Exception, asyncio.CancelledError) as error:
            drop_name()
            return self._fail(token, detour, error)

    def _lead(self, token: ObjectRef[Any], detour: PendingActor, target: ObjectRef[Any]) -> None:
        detour.end(target)
        token._settle(NONE)

    def _fail(self, token: ObjectRef[Any], detour: PendingActor, error: BaseException) -> None:
        token._state = None
        token._settle(self._node.refusal or Failure.of(error, label="an actor's handle"))
        detour.end()
