"""TensorBoard event files, without TensorFlow. TensorBoard's own file writer imports it."""

import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any


class EventFile:
    def __init__(self, directory: Path) -> None:
        self._path = directory / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"

    def write_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        from tensorboard.plugins.scalar.summary_v2 import scalar_pb

        self.write_summaries((scalar_pb(name, value) for name, value in scalars.items()), step)

    def write_summaries(self, summaries: Iterable[Any], step: int = 0) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        events = [Event(wall_time=time.time(), step=step, summary=item) for item in summaries]
        if not self._path.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            events.insert(0, Event(wall_time=time.time(), file_version="brain.Event:2"))
        with self._path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())
