import asyncio
import random
import socket

import pytest
from support import eventually

from actorflow._transport.link import HEADER, MAX_FRAME, FrameError, Frames, Link, frame


def test_messages_come_out_whole_however_the_stream_is_cut():
    rng = random.Random(1)
    for _ in range(200):
        batches = [[(i, rng.randbytes(rng.choice([0, 5, 3000]))) for i in range(rng.randrange(4))] for _ in range(8)]
        stream, frames, found = b"".join(map(frame, batches)), Frames(), []
        while stream:
            cut = rng.choice([0, 1, 7, 8, 9, 100, 5000])
            found += frames.feed(stream[:cut])
            stream = stream[cut:]
        assert found == [message for batch in batches for message in batch]


@pytest.mark.parametrize(
    "data", [HEADER.pack(MAX_FRAME + 1), b"GET / HTTP/1.1\r\n", HEADER.pack(3) + b"abc", HEADER.pack(0), frame(5)]
)
def test_what_is_not_a_frame_is_refused(data):
    with pytest.raises(FrameError):
        Frames().feed(data)


@pytest.mark.parametrize("size", [10, 50_000, 3 << 20])
async def test_a_congested_link_keeps_its_buffer_small_and_delivers_all_before_it_closes(size):
    received, drains, closed = [], [], asyncio.Event()
    sender, reader = Link(received.extend, lambda: None), Link(received.extend, closed.set)
    sender.on_drain.append(lambda: drains.append(sender.congested))
    ours, theirs = socket.socketpair()
    sender.attach(ours)
    messages = [(number, bytes([number % 256]) * size) for number in range(min(30_000_000 // size, 100_000))]
    for message in messages:
        sender.send(message)
    await eventually(lambda: sender.congested)
    assert sender._transport.get_write_buffer_size() < 1 << 20

    reader.attach(theirs)
    await eventually(lambda: drains)
    for message in messages:
        sender.send(message)
    sender.close()
    await closed.wait()
    assert received == messages * 2
    assert not any(drains)
