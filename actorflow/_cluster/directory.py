"""Names and detached actors across the nodes of a store."""

from __future__ import annotations

from actorflow._core.names import Found, Key
from actorflow._core.node import LocalNode
from actorflow._core.peer import Peer


class Directory:
    def __init__(self, node: LocalNode) -> None:
        self._node = node

    async def keeper(self) -> Peer | None:
        return None

    async def find(self, key: Key) -> Found | None:
        return None

    async def register(self, key: Key | None, detached: bool) -> bool:
        return True

    def unregister(self, key: Key) -> None:
        return None
