"""Serve live audio: the chunks of all clients are gathered into ticks, and each tick is one push.

The clients here are simulated, and the weights are random.
"""

import asyncio
from collections.abc import AsyncIterator

import numpy as np
from numpy.typing import NDArray

import dnnwrap as dw

Array = NDArray[np.generic]
Tick = dict[int, tuple[Array, asyncio.Future[Array]]]  # by stream: its chunk, and its result

RATE, CLIENTS, TICK_SECONDS = 16_000, 24, 0.02


class Server:
    def __init__(self, model: dw.Model, capacity: int) -> None:
        self._pool, self._places = model.stream_pool(capacity), asyncio.Semaphore(capacity)
        self._waiting: Tick = {}

    async def results(self, chunks: AsyncIterator[Array]) -> AsyncIterator[Array]:
        """Those of one client, as they become final."""
        async with self._places:
            stream = self._pool.open()
            try:
                async for chunk in chunks:
                    result = asyncio.get_running_loop().create_future()
                    self._waiting[stream] = chunk, result
                    yield await result
            except BaseException:  # the client has gone, or sent a bad chunk
                self._waiting.pop(stream, None)
                self._pool.close(stream)
                raise
            yield self._pool.flush(stream)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            tick, self._waiting = self._waiting, {}
            self._push({stream: own for stream, own in tick.items() if not own[1].cancelled()})

    def _push(self, tick: Tick) -> None:
        try:
            outputs = self._pool.push(list(tick), [chunk for chunk, _ in tick.values()])
        except dw.InputError as error:  # no stream has changed, so only a bad chunk's client fails
            for stream, (chunk, result) in tick.items():
                if len(tick) > 1:
                    self._push({stream: (chunk, result)})
                else:
                    result.set_exception(error)
        else:
            for (_, result), output in zip(tick.values(), outputs, strict=True):
                result.set_result(output)


async def microphone(samples: Array, size: int) -> AsyncIterator[Array]:
    for start in range(0, len(samples), size):
        await asyncio.sleep(size / RATE / 10)  # ten times as fast as speech
        yield samples[start : start + size]


async def client(server: Server, model: dw.Model, seed: int) -> int:
    rng = np.random.default_rng(seed)
    samples = rng.integers(-3000, 3000, rng.integers(RATE // 2, RATE), np.int16)
    await asyncio.sleep(rng.uniform(0, 0.2))
    chunks = microphone(samples, int(rng.integers(800, 4000)))
    frames = np.concatenate([each async for each in server.results(chunks)])
    np.testing.assert_allclose(frames, model([samples])[0], atol=1e-3)
    return len(frames)


async def main() -> None:
    model = dw.load("wenet-conv2d4", weights="random").from_audio(RATE)
    server = Server(model, capacity=16)
    async with asyncio.TaskGroup() as tasks:
        ticking = tasks.create_task(server.run())
        counts = await asyncio.gather(*(client(server, model, seed) for seed in range(CLIENTS)))
        ticking.cancel()
    print(f"{len(counts)} clients got {sum(counts)} frames, each as from its whole recording.")


if __name__ == "__main__":
    asyncio.run(main())
