import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from finetune.heads import linear, ridge, sequences
from finetune.heads.base import FeatureBlock, FeatureSet
from finetune.heads.linear import LinearHead
from finetune.tasks import Multiclass
from finetune.training.leakage import measure_leakage

TASK = Multiclass(tuple("abcd"))


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(2, 40), st.sampled_from([5, 60]))
@pytest.mark.parametrize("method", [ridge.solve_dual, ridge.solve_primal])
def test_out_of_fold_scores_equal_those_of_refitting_without_each_group(method, seed, count, width):
    random = np.random.default_rng(seed)
    x, y = (random.normal(size=(40, n)).astype("f4") for n in (width, 3))
    groups = np.append(random.integers(0, count, 39), count)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ridge, "CHUNK_SIZE", 8)  # so that some groups are larger than a chunk
        kernel, scores = method(x.__getitem__, y.__getitem__, groups)
    reference = Ridge(1, fit_intercept=False)
    np.testing.assert_allclose(kernel, reference.fit(x, y).coef_.T, atol=1e-3)
    for group in np.unique(groups):
        is_left_out = groups == group
        np.testing.assert_allclose(
            scores[is_left_out],
            reference.fit(x[~is_left_out], y[~is_left_out]).predict(x[is_left_out]),
            atol=2e-3,
        )


def create_features(count, seed=0):
    """One block that separates the classes, on a different scale, and one of noise."""
    random = np.random.default_rng(seed)
    labels = random.integers(0, 4, count)
    useful = np.random.default_rng(9).normal(size=(4, 30))[labels] * 0.5
    useful += random.normal(size=useful.shape)
    return np.hstack([100 + 7 * useful, random.normal(size=(count, 200))]).astype("f4"), labels


def fit_head(rows, labels, groups=None, l2=None):
    blocks = [FeatureBlock("useful", [30], 0.3), FeatureBlock("noise", [rows.shape[1] - 30], 0.3)]
    groups = np.arange(len(rows)) if groups is None else groups
    return LinearHead.fit(FeatureSet(rows.__getitem__, blocks, labels, labels, groups), TASK, l2)


@pytest.mark.parametrize("max_dual_rows", [10, 5000])
def test_the_informative_block_dominates_and_accuracy_holds_on_new_samples(
    monkeypatch, max_dual_rows
):
    monkeypatch.setattr(linear, "MAX_DUAL_ROWS", max_dual_rows)
    monkeypatch.setattr(linear, "SUBSET_SIZE", 300)
    (rows, labels), (new_rows, new_labels) = create_features(800), create_features(2000, seed=1)
    head_fit = fit_head(rows, labels)
    accuracy = (head_fit.head.predict(new_rows).argmax(1) == new_labels).mean()
    assert head_fit.summary["pools"]["useful"] > 0.8 and accuracy > 0.85
    assert not head_fit.summary["in_bursts"]
    assert (head_fit.scores.argmax(1) == labels).mean() == pytest.approx(accuracy, abs=0.03)


def test_an_explicit_l2_is_used():
    weak, strong = (fit_head(*create_features(200), l2=l2) for l2 in (0.05, 50))
    assert (weak.summary["l2"], strong.summary["l2"]) == pytest.approx((0.05, 50))
    assert np.linalg.norm(strong.head.kernel) < 0.5 * np.linalg.norm(weak.head.kernel)


def test_image_sequences_are_detected_and_left_out_whole():
    random = np.random.default_rng(0)
    scenes, labels = random.normal(size=(60, 230)), random.integers(0, 4, 60)
    rows = (scenes.repeat(5, 0) + random.normal(0, 0.35, (300, 230))).astype("f4")
    head_fit = fit_head(rows, labels.repeat(5))
    assert head_fit.summary["in_bursts"] == 300
    assert (head_fit.scores.argmax(1) == labels.repeat(5)).mean() < 0.5


def test_a_class_of_uniformly_similar_images_is_not_a_sequence():
    random = np.random.default_rng(0)
    labels = np.arange(200) % 4
    rows = (random.normal(size=(4, 230))[labels] + random.normal(0, 0.3, (200, 230))).astype("f4")
    assert not fit_head(rows, labels).summary["in_bursts"]


def test_a_densely_sampled_class_has_no_image_sequences(monkeypatch):
    random = np.random.default_rng(0)
    labels = np.arange(600) % 4
    bases, centers = random.normal(size=(4, 14, 230)), random.normal(0, 2.5, (4, 230))
    rows = centers[labels] + np.einsum("nk,nkd->nd", random.normal(size=(600, 14)), bases[labels])
    assert not fit_head(rows.astype("f4"), labels).summary["in_bursts"]
    monkeypatch.setattr(sequences, "_GAP_RATIO", 1)  # most images do have a close neighbor
    assert fit_head(rows.astype("f4"), labels).summary["in_bursts"] > 300


def test_long_image_sequences_are_left_out_whole():
    random = np.random.default_rng(0)
    scenes = np.arange(16).repeat(25)
    rows = random.normal(size=(16, 230))[scenes] + random.normal(0, 0.35, (400, 230))
    groups = fit_head(rows.astype("f4"), scenes % 4).groups
    assert len({*groups}) == len({*zip(groups, scenes, strict=True)}) == 16


@pytest.mark.parametrize("count", [120, 3000])
def test_leakage_is_found_for_subjects_but_not_for_unrelated_keys(count):
    random = np.random.default_rng(0)
    subjects = np.arange(count) // 4
    labels = subjects % 4
    rows = random.normal(size=(count, 600))[subjects] + random.normal(size=(count, 600))

    def measure_with_groups(keys, groups):
        read, blocks = rows.astype("f4").__getitem__, [FeatureBlock("all", [600], 1)]
        return measure_leakage(
            TASK, FeatureSet(read, blocks, labels, labels, groups), keys.astype(str)
        )

    ungrouped, grouped = measure_with_groups(subjects, np.arange(count))
    assert ungrouped > 0.6 and grouped < 0.35
    assert measure_with_groups(random.integers(0, 20, count), np.arange(count)) is None
    assert measure_with_groups(labels, np.arange(count)) is None  # another spelling of the class
    assert measure_with_groups(subjects, subjects) is None  # grouped already
