"""The connection's states, over a transport that is fed by hand."""

import asyncio
import functools

import pytest

from tokenkeep_frontend.engines.sglang.connection import READ_SIZE, Connection, State

HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
HINTS = b"HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n"
END = b"0\r\n\r\n"


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def in_a_loop(test):
    return functools.wraps(test)(lambda *arguments, **keywords: asyncio.run(test(*arguments, **keywords)))


class Wire:
    def __init__(self):
        self.paused, self.pooled = False, []
        self.connection = Connection(self.pooled.append)
        self.connection.connection_made(self)
        self.receive = self.connection.data_received

    async def send(self, *reads, silence=60):
        sending = await started(self.connection.send([b"request"], silence))
        for data in reads:
            self.receive(data)
        await sending

    def writelines(self, data):
        pass

    def abort(self):
        pass

    def pause_reading(self):
        self.paused = True

    def resume_reading(self):
        self.paused = False


async def started(work):
    task = asyncio.create_task(work)
    await asyncio.sleep(0)
    return task


@pytest.mark.parametrize("reads", [[HINTS, HINTS, HEAD + chunk(b"a")], [HINTS + HEAD + chunk(b"a")]])
@in_a_loop
async def test_an_interim_reply_is_skipped_and_the_connection_is_pooled_once(reads):
    wire = Wire()
    await wire.send(*reads)
    assert (wire.connection.status, await wire.connection.read()) == (200, b"a")
    wire.connection.release(reusable=True)
    assert wire.pooled == []
    wire.receive(END)
    assert wire.pooled == [wire.connection]


@in_a_loop
async def test_an_interim_reply_alone_is_no_reply():
    wire = Wire()
    sending = await started(wire.send(HINTS))
    await asyncio.sleep(0)
    wire.connection.connection_lost(None)
    with pytest.raises(ConnectionResetError):
        await sending


@in_a_loop
async def test_nothing_of_one_reply_reaches_the_next():
    wire = Wire()
    await wire.send(HEAD + chunk(b"unread"))
    wire.connection.release(reusable=True)
    wire.receive(chunk(b"late") + END)
    await wire.send(HEAD + chunk(b"second") + END)
    assert [await wire.connection.read(), await wire.connection.read()] == [b"second", b""]


@pytest.mark.parametrize("unasked", [HEAD, HINTS, b"junk"])
@in_a_loop
async def test_bytes_that_nobody_asked_for_close_an_idle_connection(unasked):
    wire = Wire()
    await wire.send(HEAD + END)
    wire.connection.release(reusable=True)
    wire.receive(unasked)
    assert wire.connection.state is State.CLOSED


@pytest.mark.parametrize(
    ("reply", "reusable"),
    [(HEAD + chunk(b"a"), False), (b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 0\r\n\r\n", True)],
    ids=["abandoned", "not kept alive"],
)
@in_a_loop
async def test_a_connection_that_cannot_be_used_again_is_not_pooled(reply, reusable):
    wire = Wire()
    await wire.send(reply)
    wire.connection.release(reusable=reusable)
    assert (wire.connection.state, wire.pooled) == (State.CLOSED, [])


@in_a_loop
async def test_a_diverted_body_is_consumed_within_the_sockets_callback():
    wire, seen = Wire(), []
    await wire.send(HEAD)
    diverting = await started(wire.connection.divert(lambda data: seen.append(data) or data != b"enough"))
    for data in b"a", b"enough", b"kept":
        wire.receive(chunk(data))
    assert seen == [b"a", b"enough"]
    await diverting
    assert await wire.connection.read() == b"kept"


@in_a_loop
async def test_a_small_read_does_not_overtake_a_large_one():
    wire, seen = Wire(), []
    await wire.send(HEAD)
    diverting = await started(wire.connection.divert(lambda data: seen.append(data) or True))
    wire.receive(chunk(b"a" * (READ_SIZE + 1)))
    wire.receive(chunk(b"b"))
    await diverting
    assert (seen, len(await wire.connection.read()), await wire.connection.read()) == ([], READ_SIZE, b"ab")


@in_a_loop
async def test_a_consumers_failure_is_raised_and_closes_the_connection():
    wire = Wire()
    await wire.send(HEAD)
    diverting = await started(wire.connection.divert(lambda data: 1 / 0))
    wire.receive(chunk(b"a") + END)
    with pytest.raises(ZeroDivisionError):
        await diverting
    assert wire.connection.state is State.CLOSED


@in_a_loop
async def test_the_socket_is_paused_while_much_is_unread():
    wire = Wire()
    await wire.send(HEAD + chunk(b"a" * 4 * READ_SIZE))
    await wire.connection.read()
    assert wire.paused
    await wire.connection.read()
    assert not wire.paused


@in_a_loop
async def test_silence_is_a_timeout_after_what_came_before_it():
    wire = Wire()
    await wire.send(HEAD + chunk(b"a"), silence=0.01)
    assert await wire.connection.read() == b"a"
    with pytest.raises(TimeoutError):
        await wire.connection.read()
