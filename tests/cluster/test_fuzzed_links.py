"""Bytes that no node would send: to the frame parser, and to a server's port before and after the handshake."""

import pickle
import random
import socket
import ssl
from contextlib import ExitStack, suppress

import fuzzing
import psutil
from cluster_support import Counter
from runs_support import live, read
from support import until

import actorflow as af
from actorflow._store.queries.settings import read_settings
from actorflow._transport.handoff import _MOST_PENDING as CROWD
from actorflow._transport.link import HEADER, MAX_FRAME, FrameError, Frames, frame
from actorflow._transport.tls import Keys

# A peer that has the secret may run code, and a pickle may import or ask for any memory. These opcodes do that.
TAMED = bytes.maketrans(b"cipr\x93", b"NNNNN")


def message(chance):
    fields = [0, 1, b"", b"x", (), [], [1], None, fuzzing.value(chance, 1)]
    return chance.randrange(-1, 48), *chance.choices(fields, k=chance.randrange(10))


def bad_frame(chance):
    body = pickle.dumps([message(chance)], 5)
    match chance.randrange(5):
        case 0:
            return HEADER.pack(chance.choice([0, 1, len(body) - 1, len(body) + 1, MAX_FRAME, MAX_FRAME + 1])) + body
        case 1:
            body = fuzzing.damaged(chance, body).translate(TAMED)
        case 2:
            body = chance.randbytes(chance.randrange(40)).translate(TAMED)
        case 3:
            body = pickle.dumps(fuzzing.value(chance))
    return HEADER.pack(len(body)) + body


def test_the_parser_gives_messages_or_refuses_and_keeps_no_more_than_it_was_sent():
    chance, refused = random.Random(fuzzing.SEED), 0
    for _ in range(rounds := 2000 * fuzzing.SCALE):
        sound, frames, found = [(1, chance.randbytes(chance.randrange(99)))], Frames(), []
        assert frames.feed(frame(sound)) == sound
        stream = bad_frame(chance)
        cut = chance.randint(0, len(stream))
        try:
            found += frames.feed(stream[:cut]) + frames.feed(stream[cut:])
        except FrameError:
            refused += 1
        assert len(frames._partial) <= len(stream)
    assert 0 < refused < rounds


def opening_of_a_handshake(context):
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing := ssl.MemoryBIO()).do_handshake()
    return outgoing.read()


def say_and_leave(sock, data):
    """Returns once the other side has closed too, so it has dealt with all of it."""
    with sock, suppress(ConnectionError, ssl.SSLError):
        sock.sendall(data)
        with suppress(OSError):  # It has closed already.
            socket.socket.shutdown(sock, socket.SHUT_WR)
        while sock.recv(1 << 16):
            pass


def test_whatever_comes_to_a_port_harms_no_node_and_no_other_link(project, tmp_path):
    with open(tmp_path / "log", "w") as log:
        project.start("-m", "actorflow", "start", "--block", "--num-cpus", 1, "--host", "127.0.0.1", stderr=log)
    (server,) = until(lambda: live("server"), 60)
    af.init(address="auto")
    counter, chance = Counter.remote(), random.Random(fuzzing.SEED)
    assert af.get(counter.add.remote())[0] == 1
    nodes, keys = [server, *live("context")], Keys(read(read_settings)["secret"], 10).client
    processes, hello = [psutil.Process(node.pid) for node in nodes], opening_of_a_handshake(keys)

    def knock(node_id=""):
        sock = socket.create_connection(tuple(server.details["address"]), timeout=60)
        sock.sendall(node_id.encode())
        return sock

    for node in nodes:  # The first handshake loads the libraries.
        say_and_leave(keys.wrap_socket(knock(node.id)), b"")
    before = [(process.num_fds(), process.memory_info().rss) for process in processes]

    for _ in range(60 * fuzzing.SCALE):
        node = chance.choice(nodes)
        noise = [chance.randbytes(chance.randrange(3000)), fuzzing.damaged(chance, hello), bad_frame(chance)]
        say_and_leave(knock(chance.choice(["", node.id[:7], node.id, node.id])), chance.choice(noise))
        say_and_leave(
            keys.wrap_socket(knock(node.id)), b"".join(bad_frame(chance) for _ in range(chance.randint(1, 3)))
        )

    with ExitStack() as crowd:  # Strangers who name a node, and then say nothing.
        for _ in range(3 * CROWD):
            crowd.enter_context(knock(server.id))
        say_and_leave(keys.wrap_socket(knock(server.id)), b"")
        assert processes[0].num_fds() < before[0][0] + 2.5 * CROWD  # One crowd at the port, and one in the handshake.

    for process, (handles, memory) in zip(processes, before, strict=True):
        until(lambda: process.num_fds() <= handles + 4)  # noqa: B023
        assert process.memory_info().rss < memory + 100e6  # With what the crowd's handshakes took.
    assert af.get(counter.add.remote(), timeout=60)[0] == 2
    assert {node.id for node in live("server", "context")} == {node.id for node in nodes}
