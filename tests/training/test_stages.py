import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import finetune
from finetune import FinetuneError
from finetune.config.schema import Stage
from finetune.training.checkpoint import TrainingState
from finetune.training.distribution import choose_strategy
from finetune.training.optimizers import SharedLossScale, _FusedAdam, _Muon
from tests.helpers import (
    RESNET_OVERRIDE,
    create_class_directories,
    create_image,
    read_saved_weights,
    save_image,
)


def find_changed_weights(run, original):
    """Return the names of the backbone's weights that are not bit-identical to `original`."""
    before = {layer.name: layer for layer in original.layers}
    return {
        f"{layer.name}.{new.name}"
        for layer in run.network.branches[0].backbone.graph.layers
        for new, old in zip(layer.weights, before[layer.name].weights, strict=True)
        if not np.array_equal(new, old)
    }


CONV = {"four_conv.kernel", "four_conv.bias"}
AFFINE = {"four_bn.gamma", "four_bn.beta"}
STATISTICS = {"four_bn.moving_mean", "four_bn.moving_variance"}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("recipe=probe", set()),
        ("train.freeze=all", set()),
        ("train.freeze=joined", CONV),
        ("train.freeze=-1 train.batchnorm=affine", CONV | AFFINE),
        ("recipe=full train.freeze=3 train.batchnorm=train", CONV | AFFINE | STATISTICS),
        (
            "recipe=full",
            {f"{n}_conv.{w}" for n in ("one", "two", "three", "four") for w in ("kernel", "bias")},
        ),
    ],
)
def test_a_stage_changes_exactly_the_weights_that_it_names(
    train_tiny_model, tiny_model_overrides, settings, expected
):
    assert (
        find_changed_weights(
            train_tiny_model(*settings.split()),
            finetune.backbone("keras", tiny_model_overrides[1:]),
        )
        == expected
    )


def test_frozen_batchnorm_statistics_survive_the_tail_recipe(resnet_run):
    changed = find_changed_weights(resnet_run, finetune.backbone(overrides=[RESNET_OVERRIDE]))
    assert len(changed) == 10 and all(re.fullmatch(r"layer[34].*kernel", name) for name in changed)


def test_scratch_learns_from_random_weights(train_tiny_model):
    run = train_tiny_model("recipe=scratch", "train.epochs=120", "train.lr=0.01")
    assert run.metadata.weights.source == "random" and run.metrics["test"]["accuracy"] > 0.9


def test_one_seed_gives_one_result(train_tiny_model):
    first, repeated, other = (
        read_saved_weights(train_tiny_model("recipe=full", "train.epochs=2", f"seed={n}").path)
        for n in (1, 1, 2)
    )
    assert np.array_equal(first, repeated) and not np.array_equal(first, other)


def test_the_best_checkpoint_is_selected_across_stages(train_tiny_model, tmp_path):
    create_class_directories(tmp_path / "train", 12)
    create_class_directories(tmp_path / "val", 34, seed=2)
    diverging = (
        "train.optimizer=sgd",
        "train.lr=3",
        "train.schedule=plateau",
        "train.plateau_patience=1",
    )
    run = train_tiny_model(
        *diverging, "train.warmup=0", "train.epochs=50", "train.patience=3", data=tmp_path
    )
    history = run.metrics["history"]
    assert run.metrics["kept"] == {"stage": "probe", "epoch": 1, "chosen_by_validation": True}
    assert (
        run.metrics["val"]["accuracy"] == history[0]["val_accuracy"] > history[-1]["val_accuracy"]
    )
    assert len(history) < 30 and history[-1]["learning_rate"] < 1


def test_with_few_validation_images_the_last_stage_is_selected(resnet_run):
    assert resnet_run.metrics["kept"] == {
        "stage": "head",
        "epoch": 1,
        "chosen_by_validation": False,
    }


def test_the_last_probe_learns_from_the_held_out_images_with_the_first_hyperparameters(
    train_tiny_model,
):
    tuned, probe = train_tiny_model("train.lr=0.003"), train_tiny_model("recipe=probe")
    assert tuned.metrics["kept"]["stage"] == "head"
    assert tuned.metrics["head"]["pools"] == pytest.approx(probe.metrics["head"]["pools"], abs=2e-4)
    assert tuned.metrics["head"]["l2"] == pytest.approx(probe.metrics["head"]["l2"], rel=1e-3)
    assert tuned.read_training_images().digests == probe.read_training_images().digests
    backbone_images = tuned.read_training_images(backbone_only=True).digests
    assert len(backbone_images) == 69 - tuned.metrics["val"]["photos"]


def select_best_stage(tail, head):
    """Each argument is that stage's validation accuracy and loss. The probe has 0.85 and 0.5."""
    state = TrainingState(None, [], 500, "val_accuracy")
    state.record_epoch({"stage": "probe", "val_accuracy": 0.85, "val_loss": 0.5})
    state.record_epoch({"stage": "tail", "loss": 1, "val_accuracy": tail[0], "val_loss": tail[1]})
    state.record_epoch({"stage": "head", "val_accuracy": head[0], "val_loss": head[1]})
    return state.progress.history[state.progress.best]["stage"]


@pytest.mark.parametrize(
    ("accuracy", "loss", "expected"),
    [(0.89, 0.45, "head"), (0.89, 0.55, "tail"), (0.7, 0.45, "tail")],
)
def test_the_last_probe_must_beat_the_first_and_be_near_the_best_epoch(accuracy, loss, expected):
    assert select_best_stage(tail=(0.9, 0.3), head=(accuracy, loss)) == expected


@pytest.mark.parametrize(
    ("accuracy", "loss", "expected"),
    [(0.84, 0.45, "head"), (0.86, 0.55, "head"), (0.85, 0.55, "probe"), (0.84, 0.55, "probe")],
)
def test_the_last_probe_replaces_the_first_by_its_loss_or_its_metric(accuracy, loss, expected):
    assert select_best_stage(tail=(0.86, 0.6), head=(accuracy, loss)) == expected


def test_a_diverged_stage_is_discarded_even_with_few_validation_images(train_tiny_model, capsys):
    metrics = train_tiny_model("train.lr=100", "train.epochs=1").metrics
    assert metrics["kept"] == {"stage": "probe", "epoch": 1, "chosen_by_validation": True}
    assert metrics["test"]["accuracy"] > 0.9 and "lower train.lr" in capsys.readouterr().err


def test_a_slow_decline_is_measured_from_the_best_of_the_whole_run():
    state = TrainingState(None, [], 24, "val_accuracy")
    for epoch, correct_count in enumerate([19, 16, 13, 10, 8]):
        state.record_epoch(
            {"stage": "tail", "epoch": epoch, "val_accuracy": correct_count / 24, "val_loss": 1}
        )
    assert state.progress.history[state.progress.best]["val_accuracy"] > 0.5


def test_an_overflow_on_one_replica_is_skipped_by_all():
    with (strategy := choose_strategy(2)).scope():
        variable, optimizer = keras.Variable([1.0]), SharedLossScale(keras.optimizers.SGD(1.0))
        optimizer.build([variable])

    def apply_gradients():
        is_second_replica = tf.distribute.get_replica_context().replica_id_in_sync_group == 1
        optimizer.apply([tf.where(is_second_replica, [float("inf")], [1.0])], [variable])

    tf.function(lambda: strategy.run(apply_gradients))()
    assert variable.numpy() == [1] and optimizer.dynamic_scale.numpy() < optimizer.initial_scale


def test_a_nan_loss_stops_the_run_with_advice(train_tiny_model, tmp_path):
    with pytest.raises(FinetuneError, match=r"train\.lr"):
        train_tiny_model("recipe=full", "train.lr=1e6", "train.head_lr_scale=1e35", output=tmp_path)
    assert not (tmp_path / "metrics.json").exists()


def test_a_collapsed_model_is_an_error_that_class_weights_fix(train_tiny_model, tmp_path):
    create_class_directories(tmp_path, 60, colors={"usual": (120, 120, 120)})
    create_class_directories(tmp_path, 10, seed=1, colors={"rare": (170, 90, 90)})
    with pytest.raises(FinetuneError, match='predicts "usual" for every image'):
        train_tiny_model("recipe=probe", "probe.l2=1000", data=tmp_path)
    run = train_tiny_model(
        "recipe=probe", "probe.l2=1000", "data.class_weights=balanced", data=tmp_path
    )
    assert run.metrics["val"]["balanced_accuracy"] > 0.8


@pytest.mark.parametrize("count", [3, 35])
def test_any_number_of_images_trains(train_tiny_model, tmp_path, count):
    for n in range(count):
        save_image(create_image(n, (200 * (n % 2),) * 3), tmp_path / "ab"[n % 2] / f"{n}.png")
    run = train_tiny_model("recipe=full", "train.epochs=1", "train.batchnorm=train", data=tmp_path)
    assert run.metrics["val"]["photos"]


def test_with_five_images_per_class_the_default_is_the_probe(train_tiny_model, tmp_path):
    assert train_tiny_model(data=create_class_directories(tmp_path, 5)).metrics["recipe"] == "probe"


def test_running_out_of_memory_names_the_settings(train_tiny_model):
    class ExhaustMemory(keras.callbacks.Callback):
        def on_train_batch_begin(self, *_, **__):
            tf.raw_ops.Fill(dims=tf.constant([2**58], tf.int64), value=0.0)

    with pytest.raises(FinetuneError, match=r"train\.accumulate=2"):
        train_tiny_model(callbacks=[ExhaustMemory()])


def test_the_fused_adam_equals_keras_adam():
    results = []
    for optimizer_class in (_FusedAdam, keras.optimizers.Adam):
        variable, optimizer = keras.Variable([1.0, -2.0]), optimizer_class(Stage().lr * 100)
        for _ in range(5):
            optimizer.apply([variable**3], [variable])
        results.append(variable.numpy())
    np.testing.assert_allclose(*results, rtol=1e-5)


@pytest.mark.parametrize("shape", [(3, 3, 8, 24), (16, 40)])
def test_muon_moves_a_kernel_equally_far_in_every_direction(shape):
    random, rank = np.random.default_rng(0), min(np.prod(shape[:-1]), shape[-1])
    u, _, vt = np.linalg.svd(random.normal(size=(np.prod(shape[:-1]), shape[-1])), False)
    gradient = (u * np.geomspace(1, 0.02, rank)) @ vt
    kernel, bias = keras.Variable(np.zeros(shape, "f4")), keras.Variable(np.zeros(2, "f4"))
    _Muon(0.01).apply([np.float32(gradient.reshape(shape)), np.float32([5, -0.1])], [kernel, bias])
    update = -kernel.numpy().reshape(gradient.shape)
    lengths = np.diag(u.T @ update @ vt.T)
    assert 0 < lengths.min() < lengths.max() < 2 * lengths.min()
    assert np.sqrt(np.square(update).mean()) == pytest.approx(0.2 * 0.01, rel=0.25)
    np.testing.assert_allclose(bias, [-0.01, 0.01], rtol=1e-3)
