import random

import pytest

from actorflow._transport.link import HEADER, MAX_FRAME, FrameError, Frames, frame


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
