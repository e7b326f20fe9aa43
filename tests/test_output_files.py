"""Commands preserve the user's files, and report resource exhaustion without a traceback."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import finetune
from finetune import FinetuneError
from finetune._internal.console import log, log_to_file
from finetune.artifacts.run_directory import RunDirectory
from finetune.cli.sweep import report_sweep
from finetune.config.compose import compose_config, get_run_path, load_config
from tests.helpers import read_csv_rows, read_metrics, run_cli, run_cli_subprocess

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")


@pytest.fixture(scope="module")
def commands(tmp_path_factory, image_directory, tiny_model_overrides):
    """The arguments of each command that writes an output, keyed by the output's name."""
    path = tmp_path_factory.mktemp("run")
    finetune.train(
        image_directory, "keras", [*tiny_model_overrides[1:], "recipe=probe"], output=path
    )
    run, images = f"run={path}", f"images={image_directory}/test"
    return {
        "out.csv": ["predict", run, images],
        "out.json": ["evaluate", run, f"data.path={image_directory}"],
        "out.h5": ["embed", run, images],
        "out.onnx": ["export", run, "format=onnx"],
        "out.tflite": ["export", run, "format=litert"],
        "saved_model": ["export", run, "format=savedmodel"],
        "out.keras": ["convert", *tiny_model_overrides[:2]],
        "out.png": ["inspect", f"data.path={image_directory}", *tiny_model_overrides],
    }


def test_command_overwrites_its_output_until_the_user_edits_it(commands):
    for name, args in commands.items():
        run_cli(*args, f"output={name}")
        run_cli(*args, f"output={name}")
        edited = Path(name, "notes.txt") if Path(name).is_dir() else Path(name)
        with edited.open("ab") as file:
            file.write(b"edited")
        with pytest.raises(FinetuneError, match="left as it is"):
            run_cli(*args, f"output={name}")
        assert edited.read_bytes().endswith(b"edited")
    assert not list(Path().glob(".partial*"))


def test_command_never_overwrites_an_earlier_output_that_is_its_input(commands):
    run_cli(*commands["out.csv"], "output=out.csv")
    run_cli(*commands["out.keras"], "output=out.keras")
    Path("link.csv").symlink_to("out.csv")
    for args in (
        [*commands["out.csv"][:2], "images=out.csv", "output=out.csv"],
        [*commands["out.csv"][:2], "images=link.csv", "output=./out.csv"],
        ["convert", "model=keras", "model.path=out.keras", "output=out.keras"],
    ):
        with pytest.raises(FinetuneError, match="one of the inputs"):
            run_cli(*args)


def test_output_inside_the_image_directory_can_be_rewritten(commands, image_directory):
    inputs = shutil.copytree(image_directory / "test", Path("inputs"))
    run = commands["out.csv"][1]
    for _ in range(2):
        run_cli("predict", run, "images=inputs", "output=inputs/predictions.csv")
        run_cli("evaluate", run, "data.path=inputs", "output=inputs/scores.json")
    assert len(read_csv_rows(inputs / "predictions.csv")) == 24
    assert json.loads((inputs / "scores.json").read_text())["photos"] == 24


def test_sweep_preserves_a_results_table_that_the_user_edited(
    image_directory, tiny_model_overrides
):
    record = {"settings": {}, "run": "0", "metric": None, "error": "it failed"}
    Path("sweep/.trials").mkdir(parents=True)
    Path("sweep/.trials/00000.json").write_text(json.dumps(record))
    for edit, file_count in ((False, 1), (False, 1), (True, 2), (False, 2)):
        if edit:
            Path("sweep/results.csv").write_text("edited")
        with pytest.raises(FinetuneError, match="1 of 1 trials failed"):
            report_sweep(Path("sweep"))
        assert len(list(Path("sweep").glob("results*.csv"))) == file_count
    assert Path("sweep/results.csv").read_text() == "edited"


def run_with_resource_limit(limit, value, commands):
    """Return each command's exit code. They share a process that loads its libraries first."""
    code = f"""
import json, resource, sys, psutil
from finetune.cli.main import main
from finetune._internal.tensorflow_setup import load_tensorflow
load_tensorflow()
used, exit_codes = psutil.Process().memory_info().vms, []
resource.setrlimit(resource.{limit}, ({value}, -1))
for sys.argv[1:] in {commands!r}:
    try:
        exit_codes.append(main())
    except SystemExit as error:
        exit_codes.append(error.code)
print(json.dumps(exit_codes))
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr[-3000:]
    return json.loads(process.stdout.splitlines()[-1])


@linux_only
def test_full_disk_gives_an_error_message_and_no_partial_output(
    commands, image_directory, tiny_model_overrides
):
    output_commands = [[*args, f"output=new/{name}"] for name, args in commands.items()]
    train_args = [
        f"data.path={image_directory}",
        *tiny_model_overrides,
        "recipe=probe",
        "hydra.run.dir=run",
    ]
    exit_codes = run_with_resource_limit("RLIMIT_FSIZE", 600, [*output_commands, train_args])
    assert all("Free some space" in str(exit_code) for exit_code in exit_codes), exit_codes
    assert not list(Path("new").iterdir())
    run_cli(*train_args)
    assert read_metrics("run")["test"]["photos"] == 24


@linux_only
def test_logging_to_a_full_disk_prints_no_traceback(capsys):
    with log_to_file(Path("/dev/full")):
        log.info("a line")
    assert capsys.readouterr().err == "a line\n"


@linux_only
def test_out_of_memory_gives_an_error_message(image_directory):
    train_args = [
        f"data.path={image_directory}",
        "model=resnet18",
        "recipe=scratch",
        "model.size=2048",
    ]
    [exit_code] = run_with_resource_limit("RLIMIT_AS", "used + (2 << 30)", [train_args])
    assert "out of memory" in exit_code


def test_run_interrupted_during_its_report_can_be_resumed(train_tiny_model, monkeypatch, capsys):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("finetune.api.job.render_report", raise_interrupt)
        train_tiny_model("recipe=probe", output="run")
    assert "resume run=" in capsys.readouterr().err
    run_cli("resume", "run=run")
    assert Path("run/report.html").exists() and read_metrics("run")["test"]["photos"] == 24


def test_concurrent_runs_get_distinct_directories():
    with ThreadPoolExecutor(8) as pool:
        directories = pool.map(RunDirectory.create_unique, [Path("runs/now")] * 8)
    assert (
        len({directory.path for directory in directories}) == len(list(Path("runs").iterdir())) == 8
    )


@pytest.mark.parametrize(
    "path",
    [
        r"C:\Users\né\new photos",
        "D:\\",
        r"\\server\share\x",
        r"a\${b}\n",
        "${x}",
        "it's\\",
        r"a\'b",
    ],
)
def test_paths_with_special_characters_are_preserved(path):
    composed = compose_config([f"data.path={path}", f"hydra.run.dir={path}"])
    assert composed.data.path == composed.hydra.run.dir == path
    assert get_run_path(composed) == (Path(path).absolute(), False)
    assert load_config(f"output={path}").output == str(Path(path).absolute())


def test_run_directory_name_may_contain_interpolation_syntax(image_directory, tiny_model_overrides):
    run_cli(
        f"data.path={image_directory}",
        *tiny_model_overrides,
        "recipe=probe",
        r"hydra.run.dir=a\b ${x}",
    )
    run_cli("export", r"run=a\b ${x}", "format=onnx", "output=${y}.onnx")
    process = run_cli_subprocess(
        "predict", r"run=a\b ${x}", f"images={image_directory}/test", "export=${y}.onnx"
    )
    assert len(process.stdout.splitlines()) == 25, process.stderr
