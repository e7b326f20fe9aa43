"""The timings that every run records, and the TensorBoard traces of `profile=on`."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from finetune._internal.event_file import EventFile
from finetune._internal.tensorflow_setup import load_tensorflow
from finetune.config.schema import ProfileConfig

_WARM_UP_STEPS = 2  # these trace the graph and fill the pipeline


@dataclass
class StepTimer:
    """Times every step of one loop but the first, and profiles those in `traced_steps`."""

    directory: Path
    traced_steps: range
    step: int = 0
    image_count: int = 0
    seconds: float = 0
    input_wait_seconds: float = 0
    is_tracing: bool = False

    def begin_step(self) -> None:
        if self.traced_steps and self.step == self.traced_steps.start:
            _load_tracer().start(str(self.directory))
            self.is_tracing = True
        self.step_start_time = time.perf_counter()

    def trace_step(self) -> Any:
        """Return the context manager that marks the current step in the trace."""
        if not self.is_tracing:
            return nullcontext()
        return _load_tracer().Trace("train", step_num=self.step, _r=1)

    def end_step(self, image_count: int, input_wait_seconds: float) -> None:
        self.step += 1
        if self.step > 1:
            self.image_count += image_count
            self.seconds += time.perf_counter() - self.step_start_time
            self.input_wait_seconds += input_wait_seconds
        if self.step == self.traced_steps.stop:
            self.stop_trace()

    def stop_trace(self) -> None:
        if self.is_tracing:
            self.is_tracing = False
            _load_tracer().stop()


class Profiler:
    """Times a run from `start_time`, a `time.perf_counter()`, and writes its TensorBoard events."""

    def __init__(self, config: ProfileConfig, directory: Path, start_time: float) -> None:
        self.config, self.directory, self.start_time = config, directory, start_time
        self.phases = defaultdict(float, {"start-up and photos": time.perf_counter() - start_time})
        self.timers: dict[str, StepTimer] = {}
        self.write_scalars = EventFile(directory).write_scalars

    @contextmanager
    def time_phase(self, name: str) -> Iterator[None]:
        """Add the elapsed time to the phase `name`, excluding that of nested phases."""
        start_time, previous_total = time.perf_counter(), sum(self.phases.values())
        yield
        nested_seconds = sum(self.phases.values()) - previous_total
        self.phases[name] += time.perf_counter() - start_time - nested_seconds

    def get_timer(self, name: str, step_count: int) -> StepTimer:
        # TensorBoard drops a trace's first and last steps, so two more are traced.
        length = min(self.config.steps + 2, step_count) if self.config.enabled else 0
        first = min(_WARM_UP_STEPS, step_count - length)
        timer = StepTimer(self.directory / name, range(first, first + length))
        return self.timers.setdefault(name, timer)

    def time_batches[T: Sized](self, name: str, batches: Iterable[T], count: int) -> Iterator[T]:
        """Yield `count` batches, and time the work on each as one step of the loop `name`."""
        timer, iterator = self.get_timer(name, count), iter(batches)
        try:
            for _ in range(count):
                timer.begin_step()
                with timer.trace_step():
                    batch = next(iterator)
                    input_wait_seconds = time.perf_counter() - timer.step_start_time
                    yield batch
                timer.end_step(len(batch), input_wait_seconds)
        finally:
            timer.stop_trace()

    def summarize_timings(self) -> dict[str, Any]:
        """Return the `timings` of metrics.json, and write them to TensorBoard."""
        loops = [(name, timer) for name, timer in self.timers.items() if timer.image_count]
        summary: dict[str, dict[str, float]] = {
            "seconds": {name: round(seconds, 3) for name, seconds in self.phases.items()},
            "images_per_second": {name: round(t.image_count / t.seconds, 1) for name, t in loops},
            "input_wait": {name: round(t.input_wait_seconds / t.seconds, 4) for name, t in loops},
            "peak_memory_mb": {"host": round(_get_peak_host_bytes() / 1e6)},
        }
        if tf := sys.modules.get("tensorflow"):  # without it, no GPU was used
            for index in range(len(tf.config.list_logical_devices("GPU"))):
                peak = tf.config.experimental.get_memory_info(f"GPU:{index}")["peak"]
                summary["peak_memory_mb"][f"gpu{index}"] = round(peak / 1e6)
        self.write_scalars({f"{k}/{n}": v for k, row in summary.items() for n, v in row.items()}, 0)
        return summary


def _load_tracer() -> Any:
    load_tensorflow()
    import tensorflow as tf

    return tf.profiler.experimental


def _get_peak_host_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if psutil.MACOS else peak * 1024
