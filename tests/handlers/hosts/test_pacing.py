import asyncio
import socket

from handlers.hosts.djl.pacing import FRAMES_PER_TURN, take_turns


async def start_reading(djl_python, count):
    """Read a stream of this many frames as DJL does: into a queue, as fast as they come."""
    queue = []

    async def frames():
        for _ in range(count):
            await asyncio.sleep(0)
            yield djl_python.Output()

    async def read():
        async for frame in take_turns(frames()):
            queue.append(frame)

    return queue, asyncio.ensure_future(read())


async def let_it_run():
    for _ in range(200):
        await asyncio.sleep(0)


def test_a_stream_has_only_a_few_frames_in_djls_queue(djl_python):
    async def check(connection):
        queue, reading = await start_reading(djl_python, 3 * FRAMES_PER_TURN)
        while not queue:
            await asyncio.sleep(0)
        queue.pop(0).send(connection)
        for waiting in (FRAMES_PER_TURN - 1, FRAMES_PER_TURN, FRAMES_PER_TURN):
            await let_it_run()
            assert len(queue) == waiting
            while queue:
                queue.pop(0).send(connection)
        await reading

    ours, theirs = socket.socketpair()
    with ours, theirs:
        asyncio.run(check(ours))


def test_a_handler_that_sends_none_of_the_frames_is_not_held_up(djl_python):
    async def check():
        queue, reading = await start_reading(djl_python, 3 * FRAMES_PER_TURN)
        await let_it_run()
        assert reading.done()
        assert len(queue) == 3 * FRAMES_PER_TURN

    asyncio.run(check())
