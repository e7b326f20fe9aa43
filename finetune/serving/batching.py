"""Combines the images of concurrent requests into batches for one model."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

type BatchFunction = Callable[[np.ndarray], Sequence[Any]]


class Batcher:
    """A batch is whatever arrived during the previous one, so a lone request never waits."""

    def __init__(self, run_batch: BatchFunction, max_size: int) -> None:
        self._run_batch, self._max_size = run_batch, max_size
        self._queue: asyncio.Queue[tuple[np.ndarray, asyncio.Future[Any]]] = asyncio.Queue()

    async def submit_image(self, pixels: np.ndarray) -> Any:
        """Return the result of `run_batch` for one decoded image."""
        self._queue.put_nowait((pixels, future := asyncio.get_running_loop().create_future()))
        return await future

    async def process_batches(self) -> None:
        """Run until it is cancelled. A batch that fails raises in each of its requests."""
        while True:
            items = [await self._queue.get()]
            while len(items) < self._max_size and not self._queue.empty():
                items.append(self._queue.get_nowait())
            images, futures = zip(*items, strict=True)
            try:
                results = await asyncio.to_thread(self._run_batch, np.stack(images))
            except Exception as error:
                for future in futures:
                    if not future.cancelled():
                        future.set_exception(error)
                continue
            for future, result in zip(futures, results, strict=True):
                if not future.cancelled():
                    future.set_result(result)
