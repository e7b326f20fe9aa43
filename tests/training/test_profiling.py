import time

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from finetune.data.image_cache import ImageCache
from finetune.training.traces import read_step_times
from tests.helpers import create_class_directories


def test_a_profile_holds_timed_steps_even_in_a_short_run(train_tiny_model, tmp_path):
    run = train_tiny_model(
        "profile=on", "train.epochs=2", data=create_class_directories(tmp_path, 60)
    )
    for loop in ("features", "tail"):
        times = read_step_times(run.path / "tensorboard" / loop)
        assert times and min(times) > 0
    assert "tail is compute-bound" in (run.path / "report.html").read_text()
    assert "Conv2D" in run.metrics["profile"][-1]


def test_a_slow_input_is_reported_as_input_bound(train_tiny_model, monkeypatch):
    read = ImageCache.read_scaled
    monkeypatch.setattr(
        ImageCache, "read_scaled", lambda s, p: time.sleep(0.3 * (len(p) == 32)) or read(s, p)
    )
    run = train_tiny_model("profile=on", "recipe=full", "train.epochs=8")
    assert run.metrics["profile"][-1].startswith("full is input-bound")
    traced = read_step_times(run.path / "tensorboard/full")
    measured = 32_000 / run.metrics["timings"]["images_per_second"]["full"]
    assert 0.5 < sum(traced) / len(traced) / measured < 1.6


def test_every_run_records_its_curves_and_timings(resnet_run):
    tags = EventAccumulator(str(resnet_run.path / "tensorboard")).Reload().Tags()["tensors"]
    assert {"loss", "val_accuracy", "seconds/tail", "input_wait/tail", "peak_memory_mb/host"} <= {
        *tags
    }
    assert resnet_run.metrics["timings"]["images_per_second"]["tail"] > 0
