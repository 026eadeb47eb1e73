"""A node's store, opened when it is first needed, and the bells that say when to look at it."""

from __future__ import annotations

import asyncio
import functools
import os
import socket
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from actorflow._node.node import LocalNode
from actorflow._store import location
from actorflow._store.records import Topic
from actorflow._system.janitor import private, user_folder

if TYPE_CHECKING:
    from collections.abc import Callable

    from actorflow._store.driver.database import Database
    from actorflow._store.driver.store import Store

POLL = 0.5  # The longest that anything waits if every bell is lost.
_LATE_RING = 0.03
_RING_GAP = 0.002


def _open(url: str, create: bool, patient: bool) -> Database | None:
    """On a thread: importing SQLAlchemy alone would hold up an application's loop."""
    from actorflow._store.driver import database

    return database.open_database(url, create, patient)


class Subscription:
    """Wakes a loop that polls as soon as a bell says that there may be something to see."""

    def __init__(self, access: StoreConnection, topics: Topic) -> None:
        self.topics, self._access = topics, access
        self._rung = False
        self._waiter: asyncio.Future[None] | None = None

    def ring(self) -> None:
        self._rung = True
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def take(self) -> bool:
        """Whether it has rung since this was last asked."""
        rung, self._rung = self._rung, False
        return rung

    async def wait(self, timeout: float = POLL) -> None:
        if not self._rung:
            loop = self._access.node.loop
            self._waiter = loop.create_future()
            timer = loop.call_later(max(min(timeout, POLL), 0.001), self.ring)
            try:
                await self._waiter
            finally:
                timer.cancel()
        self._rung = False

    def close(self) -> None:
        self._access.subscriptions.discard(self)


class StoreConnection:
    def __init__(self, node: LocalNode) -> None:
        self.node, self.url = node, node.settings.storage
        self.store: Store | None = None
        self.subscriptions: set[Subscription] = set()
        self.on_woken: Callable[[list[int]], None] = lambda keys: None
        self._opening = asyncio.Lock()
        self._suffix = f".{location.digest(self.url)}"
        self._socket: socket.socket | None = None
        self._listener: threading.Thread | None = None
        self._listening = self._stopped = self._cooling = False
        self._unsent = Topic(0)
        # A run has just ended whose caller waited in this process, so others are unlikely to be waiting too.
        self.heard_here = False
        self._late_bell: asyncio.TimerHandle | None = None

    async def open(self) -> Store:
        store = self.store or await self.existing(create=True)
        assert store
        return store

    async def existing(self, create: bool = False) -> Store | None:
        """The store, or None if there is none yet. Those who only read must not make one."""
        if self.store or not (create or location.may_exist(self.url)):
            return self.store
        patient = self.node.settings.manager is not None  # Its manager has shown that the URL is right.
        async with self._opening:
            if not self.store and (opened := await asyncio.to_thread(_open, self.url, create, patient)):
                from actorflow._store.driver.store import Store

                self.store = Store(opened, self.node.settings.store_timeout)
                self.store.on_commit = self._committed
        return self.store

    def subscribe(self, topics: Topic) -> Subscription:
        if not self._listening:
            self._listening = True
            self._listen()
        self.subscriptions.add(subscription := Subscription(self, topics))
        return subscription

    def hear(self, topics: int) -> None:
        for subscription in self.subscriptions:
            if int(subscription.topics) & topics:
                subscription.ring()

    def _committed(self, topics: Topic, woken: list[int]) -> None:
        if woken:
            self.on_woken(woken)
        if topics:
            self.ring(topics)

    def ring(self, topics: Topic) -> None:
        self.hear(int(topics))
        self._unsent |= topics
        unhurried, self.heard_here = self.heard_here and topics == Topic.RUNS, False
        if unhurried:
            self._late_bell = self._late_bell or self.node.loop.call_later(_LATE_RING, self._ring_late)
        elif not self._cooling:
            self._cooling = True
            self.node.loop.call_soon(self._ring_others)

    def _ring_late(self) -> None:
        self._late_bell = None
        if not self._cooling:
            self._ring_others()

    def _ring_others(self) -> None:
        topics, self._unsent = self._unsent, Topic(0)
        self._cooling = bool(topics) and not self._stopped
        if not (topics and self.store):
            return
        database = self.store.database
        if database.leases:
            if not self.store.trouble:
                self.store.fetch(database.notify, [f"{self.node.node_id} {int(topics)}"], lambda _: None)
        else:
            self._ring_sockets(bytes([topics]))
        if self._cooling:
            self.node.loop.call_later(_RING_GAP * (3 if database.leases else 1), self._ring_others)

    def _ring_sockets(self, message: bytes) -> None:
        folder, own = self._folder, self.node.node_id + self._suffix
        try:
            names = os.listdir(folder)
        except FileNotFoundError:  # A cleaner of temporary files took it. The polls go on.
            return
        for name in names:
            if name.endswith(self._suffix) and name != own:
                with suppress(OSError):  # It is gone, or has so many bells waiting that one more says nothing.
                    self._bell().sendto(message, os.path.join(folder, name))

    @functools.cached_property
    def _folder(self) -> str:
        return user_folder()

    def _bell(self) -> socket.socket:
        if self._socket is None:
            self._socket = private(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            self._socket.setblocking(False)
        return self._socket

    def _listen(self) -> None:
        assert self.store
        if self.store.database.leases:
            arguments = (self._notified, lambda: self._stopped)
            self._listener = threading.Thread(
                target=self.store.database.listen, args=arguments, name="actorflow-listen", daemon=True
            )
            self._listener.start()
        else:
            self.node.janitor.start()
            self._bell().bind(os.path.join(self._folder, self.node.node_id + self._suffix))
            self.node.loop.add_reader(self._bell().fileno(), self._read_bell)

    def _notified(self, payload: str) -> None:
        sender, _, topics = payload.partition(" ")
        if sender != self.node.node_id and topics.isdecimal():
            self.node.post(lambda: self.hear(int(topics)))

    def _read_bell(self) -> None:
        topics = 0
        with suppress(BlockingIOError):
            while True:
                topics |= int.from_bytes(self._bell().recv(1))
        self.hear(topics)

    async def stop(self, grace: float) -> None:
        self._stopped = True
        if self._late_bell:
            self._late_bell.cancel()
        if self.store:
            self._unsent |= Topic.WORK if self.store.node else Topic(0)
            await self.store.flush(max(grace, 3))
            self._ring_others()
            await self.store.close()
        if self._socket:
            self.node.loop.remove_reader(self._socket.fileno())
            self._socket.close()
