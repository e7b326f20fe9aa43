"""Terminal output: the logger, progress bars and text formatting."""

import html
import io
import logging
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm


def _is_notebook() -> bool:
    # IPython alone is no evidence: Keras imports it, possibly on a thread that has not finished.
    return "ipykernel" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class _ConsoleHandler(logging.Handler):
    """Writes log records above the active progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        # Notebooks render stderr as an error.
        use_stdout = _is_notebook() and record.levelno < logging.WARNING
        tqdm.write(self.format(record), file=sys.stdout if use_stdout else sys.stderr)


class _NotebookBar(tqdm):
    """An HTML element that is updated in place. tqdm's notebook bar requires ipywidgets."""

    _display_handle: Any = None

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        from IPython.display import display

        mime_bundle = {"text/html": "", "text/plain": ""}
        if msg != "":
            text = self.format_meter(**self.format_dict | {"ncols": 0})
            value = f' value="{self.n}" max="{self.total}"' if self.total else ""
            bar = f"<progress{value}></progress> {html.escape(text)}"
            mime_bundle = {"text/html": bar, "text/plain": text}
        if self._display_handle:
            self._display_handle.update(mime_bundle, raw=True)
        elif msg != "":
            self._display_handle = display(mime_bundle, raw=True, display_id=True)
        return True


log = logging.getLogger("finetune")
log.addHandler(_ConsoleHandler())
log.setLevel(logging.INFO)
log.propagate = False


def log_warning(message: str) -> None:
    log.warning(f"warning: {message}")


class _LogFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Print no traceback for a full disk: the next write of an output reports it."""


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    handler = _LogFileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        with suppress(OSError):
            handler.close()


def create_progress_bar(label: str, total: int | None, initial_count: int = 0) -> tqdm:
    """Return a bar that starts at `initial_count`. It shows only in a terminal or a notebook."""
    is_visible = (sys.stderr.isatty() or _is_notebook()) and log.isEnabledFor(logging.INFO)
    bar_class, file = (_NotebookBar, io.StringIO()) if _is_notebook() else (tqdm, sys.stderr)
    options = {"leave": False, "unit": " images", "delay": 0.5, "disable": not is_visible}
    return bar_class(desc=label, total=total, initial=initial_count, file=file, **options)


def format_command(*args: str) -> str:
    """Return a finetune command line, quoted for this platform's shell."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join(["python", "-m", "finetune", *args])


def format_size(byte_count: float) -> str:
    return f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.1f} MB"


def format_table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in cells)
