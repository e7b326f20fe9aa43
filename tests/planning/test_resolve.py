"""Planning for simulated hardware and datasets, without TensorFlow or images."""

import json
from dataclasses import replace

import pytest

from finetune import FinetuneError
from finetune.config.compose import load_config
from finetune.data.index import Index, Sample
from finetune.planning import hardware as hardware_module
from finetune.planning.hardware import Hardware, detect_hardware
from finetune.planning.plan import DataSummary, Plan
from finetune.planning.presets import PRESETS
from finetune.planning.resolve import check_hardware, resolve_plan
from finetune.tasks import Multiclass
from finetune.training.backbones import plan_explicit_backbone
from tests.helpers import create_image, save_image

DATA = DataSummary("multiclass", 6, 900, test_count=600)
SMALL_DATA = replace(DATA, train_count=300)  # too small to test an upgrade on
CPU, GPU = Hardware(has_bfloat16=True), Hardware(gpu_count=1)


def create_plan(overrides="", data=DATA, hardware=CPU, objects=()):
    config = load_config(*overrides.split())
    return resolve_plan(
        config, data, hardware, plan_explicit_backbone(config.model, False), objects
    )


def get_sizes(plan):
    return {backbone.model.name: backbone.size for backbone in plan.backbones}


def test_default_plan_is_a_linear_probe_on_uncropped_images():
    plan = create_plan()
    assert not plan.is_fine_tuned and plan.geometry.fit == "squash"
    assert plan.split.out_of_fold and not plan.split.val_fraction


@pytest.mark.parametrize(
    ("overrides", "changes", "backbones", "upgrades"),
    [
        ("", {}, "mobilenet at 224", "convnext at 160, convnext at 224"),
        ("", {"class_count": 81}, "mobilenet at 224", "convnext at 224"),
        ("", {"tiny_side": 32}, "mobilenet at 128", "convnext at 96, convnext at 128"),
        ("", {"tiny_side": 100}, "mobilenet at 160", "convnext at 128, convnext at 160"),
        ("model.size=64", {}, "mobilenet at 64", "convnext at 64"),
        ("", {"train_count": 300}, "convnext at 160, mobilenet at 160", ""),
        ("", {"train_count": 300, "class_count": 81}, "convnext at 192, mobilenet at 192", ""),
        ("", {"task": "multilabel"}, "convnext at 160, mobilenet at 160", ""),
        ("preset=good time_limit=600", {}, "convnext at 160, mobilenet at 160", ""),
        ("preset=quick", {"tiny_side": 32}, "mobilenet at 128", ""),
    ],
)
def test_the_cheap_backbone_runs_first_where_upgrades_can_be_tested(
    overrides, changes, backbones, upgrades
):
    plan = create_plan(overrides, replace(DATA, **changes))
    assert ", ".join(backbone.describe() for backbone in plan.backbones) == backbones
    assert ", ".join(upgrade.backbone.describe() for upgrade in plan.upgrades) == upgrades
    assert plan.geometry.size == max(backbone.size for backbone in plan.candidates)
    seconds = [plan.expected_seconds, *(upgrade.expected_seconds for upgrade in plan.upgrades)]
    assert seconds == sorted({*seconds})


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize(("size", "expected"), [((32, 20), 32), ((320, 240), None)])
def test_tiny_images_are_recognized_by_their_stored_size(tmp_path, suffix, size, expected):
    (broken := tmp_path / f"broken{suffix}").write_bytes(b"text")
    paths = [broken, save_image(create_image(0, size=size), tmp_path / f"image{suffix}")]
    index = Index("images", [Sample(path.name, str(path)) for path in paths])
    assert DataSummary.from_index(index, Multiclass(("a", "b")), False, "").tiny_side == expected


@pytest.mark.parametrize(
    ("overrides", "train_count", "recipe"),
    [
        ("model=resnet18", 900, "refine"),
        ("model=inception", 900, "refine"),
        ("model=resnet18", 100, "probe"),
        ("model=resnet18 preset=quick", 900, "probe"),
        ("model=resnet18 recipe=probe", 900, "probe"),
        ("model=convnext", 900, "probe"),
    ],
)
def test_the_auto_recipe_fine_tunes_the_models_that_gain_from_it(overrides, train_count, recipe):
    plan = create_plan(overrides, replace(DATA, train_count=train_count))
    assert (plan.recipe, plan.must_win) == (recipe, recipe == "refine")


@pytest.mark.parametrize(
    ("overrides", "objects", "last_stage"),
    [
        ("recipe=tail", (), "head"),
        ("recipe=full", (), "head"),
        ("train.freeze=all", (), "tail"),
        ("recipe=full", ("loss",), "full"),
        ("recipe=refine", ("callbacks",), "head"),
    ],
)
def test_a_probe_follows_fine_tuning_unless_the_user_trains_the_head(
    overrides, objects, last_stage
):
    assert create_plan(overrides, objects=objects).stages[-1].name == last_stage


def test_milder_crops_get_larger_views():
    cases = ("augment=photos", "augment=unmirrored", "augment=none", "model.size=96")
    sizes = [create_plan(f"model=resnet18 recipe=tail {case}").view_size for case in cases]
    assert sizes == [128, 152, 168, 96]


@pytest.mark.parametrize(
    "overrides", ["", "preset=best", "model=dinov2 train.lr=1e-3", "data.fold=1"]
)
def test_plan_has_reasons_and_no_auto_and_round_trips_through_json(overrides):
    plan = create_plan(overrides)
    text = json.dumps(plan.to_json())
    assert "auto" not in text and Plan.from_json(json.loads(text)) == plan
    assert all(reason in plan.describe() for reason in plan.reasons.values())


@pytest.mark.parametrize(
    ("hardware", "precisions"),
    [
        (CPU, ["int8", "float32"]),
        (Hardware(), ["int8", "float32"]),
        (GPU, ["float16", "float16", "float32"]),
        (Hardware(memory=2e9), ["float32"]),
    ],
)
def test_reduced_precision_is_used_only_by_backbones_that_support_it(hardware, precisions):
    plan = create_plan(data=SMALL_DATA, hardware=hardware)
    assert [backbone.precision for backbone in plan.backbones] == precisions


@pytest.mark.parametrize(
    ("overrides", "hardware", "expected"),
    [
        ("", CPU, ["onnx int8", "onnx float32"]),
        ("precision=float32", CPU, ["onnx float32", "onnx float32"]),
        ("precision=bfloat16", CPU, ["tensorflow bfloat16", "tensorflow bfloat16"]),
        ("profile=on", CPU, ["tensorflow bfloat16", "tensorflow float32"]),
        ("profile=on", Hardware(), ["tensorflow float32", "tensorflow float32"]),
        ("devices=2", CPU, ["tensorflow bfloat16", "tensorflow float32"]),
        ("preset=best", CPU, ["tensorflow bfloat16", "onnx int8", "onnx float32"]),
        ("recipe=tail", Hardware(), ["onnx float32"]),
        ("recipe=tail model=resnet18", Hardware(), ["tensorflow float32"]),
        ("preset=quick", GPU, ["tensorflow float32"]),
    ],
)
def test_frozen_backbones_on_one_cpu_run_in_onnx_runtime(overrides, hardware, expected):
    plan = create_plan(overrides, SMALL_DATA, hardware)
    assert [f"{backbone.runtime} {backbone.precision}" for backbone in plan.backbones] == expected
    assert plan.needs_tensorflow == (plan.is_fine_tuned or "tensorflow" in expected[0])
    candidates = create_plan(overrides, DATA, hardware).candidates
    assert {f"{backbone.runtime} {backbone.precision}" for backbone in candidates} == {*expected}


def test_multiple_gpus_shard_each_batch_and_fully_fine_tune_on_a_large_dataset():
    plan = create_plan("train.lr=1e-4", replace(DATA, train_count=5000), Hardware(gpu_count=3))
    assert (plan.devices, plan.recipe, plan.stages[1].batch_size) == (3, "full", 30)
    with pytest.raises(FinetuneError, match="batch_size=32 must be a multiple of 3"):
        create_plan("train.batch_size=32", hardware=Hardware(gpu_count=3))


@pytest.mark.parametrize(
    ("overrides", "objects", "name"),
    [
        ("train.epochs=3", (), "convnext"),
        ("augment.mixup=0.2", (), "convnext"),
        ("augment=overhead", (), "convnext"),
        ("recipe=full", (), "convnext"),
        ("train.freeze=layer2", (), "resnet18"),
        ("recipe=scratch", (), "resnet18"),
        *(("", (name,), "convnext") for name in ("loss", "optimizer", "callbacks")),
        ("model=inception train.lr=1e-3", (), "inception"),
    ],
)
def test_fine_tuning_trigger_selects_one_backbone_and_a_validation_split(overrides, objects, name):
    plan = create_plan(overrides, objects=objects)
    assert plan.is_fine_tuned and list(get_sizes(plan)) == [name] and plan.split.val_fraction == 0.1


@pytest.mark.parametrize(
    ("overrides", "objects"),
    [
        *(("recipe=probe", (name,)) for name in ("loss", "optimizer", "callbacks")),
        ("recipe=probe augment=overhead", ()),
        ("train.lr=0.1", ("optimizer",)),
        ("train.label_smoothing=0", ("loss",)),
        ("data.test_fraction=0.2", ()),
    ],
)
def test_setting_without_effect_is_rejected(overrides, objects):
    with pytest.raises(FinetuneError, match="no effect"):
        create_plan(overrides, objects=objects)


def test_best_preset_tries_fine_tuning_only_with_enough_data():
    assert (
        create_plan("preset=best").must_win and create_plan("preset=best model=resnet18").must_win
    )
    assert not create_plan("preset=best", replace(DATA, train_count=30)).is_fine_tuned


def test_the_best_ensemble_is_not_fine_tuned_with_too_little_memory():
    plan = create_plan("preset=best", hardware=Hardware(memory=4e9))
    assert not plan.is_fine_tuned and "too little memory" in plan.reasons["recipe"]
    assert create_plan("model=resnet18", hardware=Hardware(memory=4e9)).is_fine_tuned


def test_split_fractions_follow_the_dataset_size_unless_explicit():
    assert create_plan(data=DataSummary("multiclass", 2, 2000)).split.test_fraction == 0.1
    assert create_plan(data=DataSummary("multiclass", 2, 1999)).split.test_fraction == 0
    assert create_plan("recipe=tail", DataSummary("multiclass", 2, 1000)).split.val_fraction == 0.2
    split = create_plan("data.val_fraction=0.3").split
    assert (split.val_fraction, split.out_of_fold) == (0.3, False)


def test_plan_improves_with_time_limit_and_an_infeasible_limit_is_rejected():
    limits = (12, 15, 20, 30, 45, 60, 120, 600)
    plans = [create_plan(f"time_limit={limit}") for limit in limits]
    ranks = [[preset.sizes for preset in PRESETS].index(get_sizes(plan)) for plan in plans]
    assert ranks == sorted(ranks) and len({*ranks}) > 3 and plans[-1].is_fine_tuned
    assert all(p.expected_seconds <= limit for p, limit in zip(plans, limits, strict=True))
    with pytest.raises(FinetuneError, match=r"needs about \d+ seconds"):
        create_plan("time_limit=3")


def test_resuming_is_rejected_on_hardware_without_the_planned_precision():
    check_hardware(create_plan(hardware=Hardware()), CPU)
    check_hardware(create_plan(hardware=CPU), Hardware())  # int8 runs on any CPU
    for overrides, original_hardware in (("recipe=tail", CPU), ("", GPU)):
        with pytest.raises(FinetuneError, match="float16, which this machine lacks"):
            check_hardware(create_plan(overrides, hardware=original_hardware), Hardware())


def test_small_backbone_gets_a_larger_input_for_a_linear_probe():
    cases = ("recipe=probe", "preset=best", "preset=quick", "recipe=tail", "")
    sizes = [create_plan(f"model=resnet18 {overrides}").geometry.size for overrides in cases]
    assert sizes == [288, 224, 192, 192, 192]


def test_inception_is_fine_tuned_at_a_smaller_size_with_a_lower_learning_rate_for_its_head():
    probe, plan = create_plan("model=inception recipe=probe"), create_plan("model=inception")
    assert (probe.geometry.size, plan.geometry.size, plan.view_size) == (267, 235, 160)
    assert plan.stages[1].lr * plan.stages[1].head_lr_scale == pytest.approx(1e-3)
    assert create_plan("model=inception recipe=probe preset=best").geometry.size == 299


def test_only_a_cpu_caches_the_frozen_prefix():
    assert create_plan("recipe=tail", hardware=CPU).caches_prefix
    assert not create_plan("recipe=tail", hardware=GPU).caches_prefix


@pytest.mark.parametrize("reason", ["set explicitly", "as given"])
def test_resuming_allows_an_explicit_precision_in_current_and_older_plans(reason):
    plan = create_plan("precision=bfloat16")
    assert plan.reasons["precision"] == "set explicitly"
    check_hardware(replace(plan, reasons={"precision": reason}), Hardware())


def test_plan_without_a_runtime_key_defaults_to_tensorflow():
    saved = create_plan().to_json()
    for backbone in saved["backbones"]:
        del backbone["runtime"]
    assert {backbone.runtime for backbone in Plan.from_json(saved).backbones} == {"tensorflow"}


def test_resolving_the_precision_does_not_benchmark_the_cpu(monkeypatch):
    monkeypatch.setattr(hardware_module, "_measure_cpu_speed", lambda: pytest.fail("benchmarked"))
    hardware = detect_hardware.__wrapped__()
    assert hardware.resolve_precision("auto", supports_half_precision=False) == "float32"
