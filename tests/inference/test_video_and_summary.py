"""`predict` on videos, and the summary that it ends with."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import finetune
from finetune import FinetuneError
from finetune._internal.opencv import cv2
from finetune.inference.monitoring import MIN_SHIFT, PredictionMonitor
from tests.helpers import CLASS_COLORS, create_image, read_csv_rows, run_cli, save_image

FRAME_RATE = 10


@pytest.fixture(scope="module")
def run(image_directory, tiny_model_overrides, tmp_path_factory):
    output = tmp_path_factory.mktemp("run")
    return finetune.train(image_directory, "keras", tiny_model_overrides[1:], output=output)


def write_video(path, names=("red", "green", "blue"), codec="mp4v"):
    """Write one second of each class."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*codec), FRAME_RATE, (48, 40))
    for n, name in enumerate(np.repeat(names, FRAME_RATE)):
        writer.write(np.asarray(create_image(n, CLASS_COLORS[name]))[..., ::-1].copy())
    writer.release()
    return Path(path)


def test_frames_are_sampled_at_the_requested_rate(run):
    video = write_video("clip.mp4").rename("my clip %d é.MP4")
    run_cli("predict", f"run={run.path}", f"images={video}", "fps=2", "output=out.csv")
    rows = read_csv_rows("out.csv")
    assert list(rows[0])[-2:] == ["frame", "seconds"] and rows[0]["path"].endswith(video.name)
    assert [(int(row["frame"]), float(row["seconds"]), row["label"]) for row in rows] == [
        (5 * n, n / 2, label) for n, label in enumerate(np.repeat(["red", "green", "blue"], 2))
    ]
    assert [(row.frame, row.prediction.label) for row in run.predict_video(video)] == [
        (0, "red"),
        (10, "green"),
        (20, "blue"),
    ]
    assert len(list(run.predict_video(video, fps=1000))) == 3 * FRAME_RATE


def test_a_rotated_video_is_turned_upright(run, monkeypatch):
    content, shapes = write_video("clip.mp4").read_bytes(), []
    offset = content.index(b"tkhd") + 44  # the track's display matrix, as a phone writes it
    matrix = np.array([0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30], ">i4").tobytes()
    Path("clip.mp4").write_bytes(content[:offset] + matrix + content[offset + len(matrix) :])
    decoder_type, decode = type(run.metadata.decoder), run.metadata.decoder.decode_input
    monkeypatch.setattr(
        decoder_type, "decode_input", lambda _, x: shapes.append(x.shape) or decode(x)
    )
    list(run.predict_video("clip.mp4"))
    assert shapes == [(48, 40, 3)] * 3


@pytest.mark.parametrize("is_archive", [False, True])
def test_a_directory_gives_its_videos_only_with_fps(run, is_archive):
    save_image(create_image(0, CLASS_COLORS["green"]), Path("media/a.png"))
    write_video("media/b.mp4", ["red"])
    Path("media/broken.mov").write_text("text")
    source = shutil.make_archive("media", "zip", "media") if is_archive else "media"
    run_cli("predict", f"run={run.path}", f"images={source}", "output=images.csv")
    assert [*read_csv_rows("images.csv")[0]][-1] == "unfamiliar"
    run_cli("predict", f"run={run.path}", f"images={source}", "fps=1", "output=all.jsonl")
    rows = [json.loads(line) for line in Path("all.jsonl").read_text().splitlines()]
    assert [(row["label"], row["frame"]) for row in rows] == [
        ("green", None),
        ("red", 0),
        (None, None),
    ]
    assert "not a video" in rows[-1]["error"]


def test_a_truncated_video_ends_with_an_error(run):
    content = write_video("clip.avi", ["red"] * 8, "MJPG").read_bytes()
    Path("clip.avi").write_bytes(content[: len(content) // 2])
    *frames, last = run.predict_video("clip.avi")
    assert frames and "of 8.0 seconds" in last.prediction.error


def test_a_misplaced_video_or_rate_names_the_remedy(run, image_directory):
    Path("videos").mkdir()
    with pytest.raises(FinetuneError, match="predict_video"):
        run.predict(write_video("videos/clip.mp4"))
    with pytest.raises(FinetuneError, match="add fps=1"):
        run_cli("predict", f"run={run.path}", "images=videos")
    with pytest.raises(FinetuneError, match="fps=2 has no effect"):
        run_cli("predict", f"run={run.path}", f"images={image_directory}", "fps=2")


def test_predict_ends_with_the_label_counts_and_the_shift(run, image_directory, capsys):
    run_cli("predict", f"run={run.path}", f"images={image_directory}/test", "output=out.csv")
    summary, rows = capsys.readouterr().err, read_csv_rows("out.csv")
    for name in run.classes:
        assert f"{name} {sum(row['label'] == name for row in rows)}" in summary
    assert f"Out of distribution: {sum(row['unfamiliar'] == 'true' for row in rows)} (" in summary
    assert "Distribution shift: " in summary


def test_darkening_is_a_shift_but_another_mix_of_classes_is_not(default_run):
    def measure_shift(colors, brightness=1.0):
        images = [np.asarray(create_image([5, n], c)) * brightness for n, c in enumerate(colors)]
        pixels = [default_run.metadata.decoder.decode_centered(x.astype("u1")) for x in images]
        monitor = PredictionMonitor(default_run.task, default_run.ood_head)
        predictor = monitor.wrap_predictor(default_run.get_predictor("float32"))
        for batch in np.array_split(np.stack(pixels), 3):
            predictor(batch)
        return monitor.compute_shift()

    mixed = [*CLASS_COLORS.values()] * 10
    assert max(measure_shift(mixed), measure_shift([CLASS_COLORS["red"]] * 30)) < MIN_SHIFT
    assert measure_shift(mixed, brightness=0.6) > MIN_SHIFT
    assert measure_shift(mixed[:6]) is None
