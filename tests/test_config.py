import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune import FinetuneError
from finetune.config.compose import ROOT, compose_config, load_config, to_config
from finetune.planning.resolve import get_explicit_task
from finetune.tasks import TASKS
from tests.helpers import run_cli


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.epoch=3", 'Did you mean "train.epochs"'),
        ("+typo=1", "unknown setting"),
        ("model=resnet19", "inception"),
        ("recipe=fast", "probe"),
        ("+experiment=nothing", "imagenette_scratch"),
        ("train.lr=-1", "train.lr must be from"),
        ("train.lr=nan", "train.lr must be from"),
        ("train.epochs=many", "train.epochs"),
        ("train.batchnorm=off", "frozen, affine, train"),
        ("recipe=probe train.epochs=3", "no effect"),
        ("recipe=scratch probe.l2=1", "no effect"),
        ("train.plateau_patience=3", "no effect"),
        ("model=inception model.size=32", "75 or more"),
        ("data=tfds", "data.name"),
        ("data.fold=5", "from 0 to 4"),
        ("images/", "not a setting"),
    ],
)
def test_invalid_setting_is_rejected_with_a_remedy(overrides, message):
    with pytest.raises(FinetuneError, match=message):
        load_config(*overrides.split())


@pytest.mark.parametrize(
    ("key", "suggestion"),
    [
        ("epochs", '"train.epochs"'),
        ("epoch", '"train.epochs"'),
        ("model.epochs", '"train.epochs"'),
        ("learning_rate", '"train.lr"'),
        ("train.learning_rate", '"train.lr"'),
        ("image_size", '"model.size"'),
        ("size", '"model.size"'),
        ("path", '"model.path" or "data.path"'),
        ("data.image", '"data.images"'),
        ("recipie", '"recipe"'),
    ],
)
def test_unknown_key_suggests_the_setting_by_leaf_name_or_synonym(key, suggestion):
    with pytest.raises(FinetuneError) as error:
        load_config(f"{key}=3")
    assert f"Did you mean {suggestion}?" in str(error.value)


@pytest.mark.parametrize(
    ("name", "hub_id"),
    [
        ("resnet34", "timm/resnet34.TAG"),
        ("resnet34.a1_in1k", "timm/resnet34.a1_in1k"),
        ("facebook/dinov2-base", "facebook/dinov2-base"),
    ],
)
def test_unknown_model_suggests_model_weights(name, hub_id):
    with pytest.raises(FinetuneError, match=rf"(?s)inception.*model\.weights={hub_id}"):
        load_config(f"model={name}")


def test_valid_tasks_come_from_the_registry(monkeypatch):
    config = load_config("task=counting")
    with pytest.raises(FinetuneError, match=r"(?s)unknown task .*auto, multiclass"):
        get_explicit_task(config)
    monkeypatch.setitem(TASKS, "counting", TASKS["regression"])
    assert get_explicit_task(config) == "counting"


@pytest.mark.parametrize("arg", ["--help", "train.epoch=3", "model=vgg", "data.path=absent"])
def test_help_and_errors_do_not_import_tensorflow(arg):
    code = (
        f"import sys; sys.argv[1:] = [{arg!r}]; from finetune.cli.main import main\n"
        "try: main()\nfinally: print('tensorflow' in sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stdout.endswith("False\n")
    assert (process.returncode == 0) == (arg == "--help")
    assert "Traceback" not in process.stderr


@pytest.mark.parametrize(
    "path", ["My Photos (2024)/café, v=2", "2024_01", "a[1]", "it's", "${x}", "1e3"]
)
def test_paths_are_parsed_verbatim(path):
    assert load_config(f"data.path={path}").data.path == str(Path.cwd() / path)


@given(st.text("ab ,=()[]{}$\\'é*:#", min_size=1, max_size=8))
def test_verbatim_setting_preserves_arbitrary_text(text):
    assert load_config(f"data.label_column=x{text}").data.label_column == f"x{text}"


def test_tilde_expands_to_the_home_directory():
    assert load_config("data.path=~/x").data.path == str(Path.home() / "x")


@pytest.mark.parametrize(
    "path", sorted((ROOT / "experiments").glob("*.yaml")), ids=lambda p: p.stem
)
def test_every_experiment_composes_and_starts_with_its_command(path):
    to_config(compose_config([f"+experiment={path.stem}"]))
    assert f"+experiment={path.stem}" in path.read_text().splitlines()[1]


def test_hydra_flags_print_the_config_and_reject_a_sweep(capsys):
    run_cli("--run", "--cfg", "job", "seed=7")
    assert "seed: 7" in capsys.readouterr().out
    with pytest.raises(FinetuneError, match="Leave out -m"):
        run_cli("-m", "--cfg", "job", "seed=0,1")
