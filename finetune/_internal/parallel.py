"""A batched, ordered map over a thread pool."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import psutil


def count_cores() -> int:
    """Return the number of logical cores that this process may run on."""
    if hasattr(process := psutil.Process(), "cpu_affinity"):
        return len(process.cpu_affinity())
    return psutil.cpu_count() or 1


def map_in_parallel[A, B](
    function: Callable[[A], B], items: Iterable[A], batch_size: int = 32
) -> Iterator[list[B]]:
    """Yield `function(item)` in order and in batches, with about one batch queued per thread."""

    def map_batch(batch: Sequence[A]) -> list[B]:
        return [function(item) for item in batch]

    thread_count = min(count_cores(), 16)
    with ThreadPoolExecutor(thread_count) as pool:
        batches = batched(items, batch_size, strict=False)
        yield from pool.map(map_batch, batches, buffersize=thread_count)
