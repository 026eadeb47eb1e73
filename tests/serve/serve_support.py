"""An HTTP client, steady traffic, and views of Serve's status."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

from support import until

from actorflow import serve


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    def json(self):
        return json.loads(self.body)


class Exchange(NamedTuple):
    sent_at: float
    status: int
    text: str


def start(**options):
    return serve.start(http_options={"port": 0, **options})


def send(url, path="/", method="GET", body=None, headers=None):
    """A connection on which the request has been sent."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    connection.request(method, path, body, headers or {})
    return connection


def receive(connection):
    with closing(connection):
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


def fetch(*arguments, **options):
    return receive(send(*arguments, **options))


@contextmanager
def traffic(url, clients=4):
    """Gives the list to which each `Exchange` is added."""
    replies, done = [], threading.Event()

    def client():
        while not done.wait(0.005):
            now = time.monotonic()
            try:
                reply = fetch(url)
                replies.append(Exchange(now, reply.status, reply.text))
            except OSError as error:
                replies.append(Exchange(now, 0, repr(error)))

    threads = [threading.Thread(target=client) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield replies
    finally:
        done.set()
        for thread in threads:
            thread.join()


def overview(deployment, app="default"):
    return serve.status().applications[app].deployments[deployment]


def until_load(deployment, ongoing, queued=0):
    until(lambda: ((now := overview(deployment)).ongoing_requests, now.queued_requests) == (ongoing, queued))
