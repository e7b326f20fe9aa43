import sys
from types import ModuleType

from jupyter_client.manager import start_new_kernel
from tqdm import tqdm

from finetune._internal.console import create_progress_bar
from tests.helpers import ROOT, read_csv_rows, run_cli

CELL = f"""
import sys, time
sys.path.insert(0, {str(ROOT)!r})
from finetune._internal.console import create_progress_bar, log
with create_progress_bar("<Reading>", 4) as bar:
    for _ in range(4):
        time.sleep(0.3)
        bar.update()
        log.info("a line")
"""


def test_a_run_shows_its_verdict_and_images(train_tiny_model):
    html = (run := train_tiny_model())._repr_html_()
    assert run.metrics["verdict"]["figures"][0] in html and "clearly better" in html
    assert 'src="data:image/jpeg' in html and "<script" not in html


def test_to_frame_matches_the_csv_and_imports_pandas_lazily(
    train_tiny_model, image_directory, tmp_path, monkeypatch
):
    run = train_tiny_model()
    (directory := tmp_path / "new").mkdir()
    (directory / "broken.png").write_text("not an image")
    (directory / "red.png").write_bytes((image_directory / "test/red/red1_0.png").read_bytes())
    run_cli("predict", f"run={run.path}", f"images={directory}", "top_k=2", "output=table.csv")
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "pandas", None)
        predictions = run.predict(directory, top_k=2)
    frame, rows = predictions.to_frame(), read_csv_rows("table.csv")
    assert isinstance(predictions, list) and list(frame.columns) == list(rows[0])
    assert frame.label[1] == "red" and frame.confidence_2[1] == float(rows[1]["confidence_2"])
    assert frame.error[0] == rows[0]["error"] and frame.confidence.isna()[0]


def test_in_a_real_kernel_a_bar_is_drawn_in_place_and_then_cleared():
    manager, client = start_new_kernel()
    messages = []
    try:
        client.execute_interactive(CELL, output_hook=messages.append, timeout=60)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    drawn = [m for m in messages if m["msg_type"].endswith("display_data")]
    assert [m["msg_type"] for m in drawn].count("display_data") == 1
    *bars, last = (m["content"]["data"]["text/html"] for m in drawn)
    assert all("<progress" in bar and "&lt;Reading" in bar for bar in bars)
    assert 'value="4" max="4"' in bars[-1] and last == ""
    streams = [m["content"] for m in messages if m["msg_type"] == "stream"]
    assert {stream["name"] for stream in streams} == {"stdout"}
    assert "".join(stream["text"] for stream in streams) == "a line\n" * 4


def test_a_bar_works_while_keras_is_half_way_through_importing_ipython(monkeypatch):
    monkeypatch.setitem(sys.modules, "IPython", ModuleType("IPython"))
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    with create_progress_bar("Decoding", 2) as bar:
        assert type(bar) is tqdm
