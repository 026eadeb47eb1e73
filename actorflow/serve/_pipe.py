"""The buffer between a streaming handler and the controller, which pulls its items in batches."""

from __future__ import annotations

import asyncio
from typing import Any

# Past either, the producer waits for its reader.
MAX_ITEMS, MAX_BYTES = 256, 256 * 1024


class Pipe:
    """A bounded buffer with one producer and one reader."""

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._size = 0
        self.closed = False
        self._filled, self._emptied = asyncio.Event(), asyncio.Event()

    async def put(self, item: Any, size: int, last: bool = False) -> None:
        self._items.append(item)
        self._size += size
        self._filled.set()
        if last:
            self.closed = True
        elif len(self._items) >= MAX_ITEMS or self._size >= MAX_BYTES:
            self._emptied.clear()
            await self._emptied.wait()
        else:
            await asyncio.sleep(0)  # A producer that never waits would hold its items back.

    def close(self) -> None:
        self.closed = True
        self._filled.set()

    async def take(self) -> tuple[list[Any], bool]:
        """Wait for items, and return all that there are, and whether more may come."""
        if not self.closed:
            await self._filled.wait()
        items, self._items, self._size = self._items, [], 0
        self._filled.clear()
        self._emptied.set()
        return items, not self.closed
