"""HDF5 output that survives a full disk. The library crashes if a write fails during close."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class _DeferredErrorFile(io.FileIO):
    """Hides write errors from HDF5, and stores the first one for `raise_error`."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        remaining = buffer = memoryview(data).cast("B")
        try:
            while remaining:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.error = self.error or error.with_traceback(None)
        return len(buffer)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0

    def raise_error(self) -> None:
        if self.error:
            raise OSError(self.error.errno, self.error.strerror)


@contextmanager
def create_hdf5(path: Path) -> Iterator[tuple[Any, Callable[[], None]]]:
    """Yield an `h5py.File`, and a function that raises OSError if any write has failed so far."""
    import h5py

    with _DeferredErrorFile(path, "w+") as raw_file:
        try:
            with h5py.File(raw_file, "w") as file:
                yield file, raw_file.raise_error
        finally:
            raw_file.raise_error()
