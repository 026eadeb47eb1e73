"""Creating actors, and finding them by name."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from actorflow._core.actors import Actor, Detour
from actorflow._core.calls import Call
from actorflow._core.objects import NONE, Failure, ObjectRef

if TYPE_CHECKING:
    from actorflow._core.node import LocalNode
    from actorflow._core.peer import Peer

# Where a detached actor's name goes if no namespace is given, so that a later script can find it.
SHARED_NAMESPACE = "default"
Key = tuple[str, str]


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


class Names:
    def __init__(self, node: LocalNode) -> None:
        self._node = node
        self._local: dict[Key, tuple[weakref.ref[ObjectRef[Any]], bytes]] = {}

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
        detour = token._state = Detour(self._node)

        async def look() -> None:
            try:
                self._lead(token, detour, (await self.require(name, namespace)).token)
            except Exception as error:
                self._fail(token, detour, error)

        self._node.spawn(look())
        return token

    def create(self, request: Call) -> None:
        options = request.plan.options
        if options.name or options.lifetime == "detached":
            detour = request.ref._state = Detour(self._node)
            self._node.spawn(self._create_known(request, detour))
        else:
            Actor(self._node, request)

    async def _create_known(self, request: Call, detour: Detour) -> None:
        token, options, directory = request.ref, request.plan.options, self._node.directory
        name, detached = options.name, options.lifetime == "detached"
        space = self.namespaces(options.namespace)[-1 if detached else 0]
        key, entry = (space, name) if name else None, (weakref.ref(token), options.interface)
        existing = self.find_here(name, options.namespace) if name else None

        def drop_name() -> None:
            if key and self._local.get(key) is entry:
                del self._local[key]
                directory.unregister(key)

        try:
            if not existing and detached and (keeper := await directory.keeper()):
                request.plan, token._state = request.plan.changed(namespace=space), None
                keeper.submit(request)
                return detour.end()
            if key and not (existing := existing or self.find_here(key[1], space)):
                self._local[key] = entry
            if not existing and await directory.register(key, detached):
                Actor(self._node, request).on_death = drop_name
                return detour.end()
            drop_name()
            if not options.get_if_exists:
                raise ValueError(f"an actor named {name!r} already exists; give get_if_exists=True to use that one")
            return self._lead(token, detour, (existing or await self.require(name or "", space)).token)
        except Exception as error:
            drop_name()
            return self._fail(token, detour, error)

    def _lead(self, token: ObjectRef[Any], detour: Detour, target: ObjectRef[Any]) -> None:
        detour.end(target)
        token._settle(NONE)

    def _fail(self, token: ObjectRef[Any], detour: Detour, error: Exception) -> None:
        token._state = None
        token._settle(Failure.of(error, label="an actor's handle"))
        detour.end()
