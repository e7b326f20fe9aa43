"""Confidence intervals count groups. Coverage is checked by seeded simulation."""

import numpy as np
import pytest
from scipy import stats

from finetune.tasks import Multilabel, Regression
from finetune.tasks.intervals import Proportion

GROUP_SIZES = {"equal": [15] * 20, "few": [40] * 4, "unequal": [60, 30, 15, 8, 4, *[1] * 30]}
REGRESSION = Regression(("value",), 0, 1, (None, None), 1)


def make_groups(sizes):
    return np.repeat(np.arange(len(sizes)), sizes)


def draw_normal(random, groups, correlation):
    """Standard normal values, with this correlation within each group."""
    shared, individual = random.normal(size=(2, len(groups)))
    return np.sqrt(correlation) * shared[groups] + np.sqrt(1 - correlation) * individual


@pytest.mark.parametrize("duplicate_count", [1, 15])
@pytest.mark.parametrize("correct", [0, 13, 20])
def test_duplicates_give_the_textbook_results_of_their_distinct_images(correct, duplicate_count):
    groups = make_groups([duplicate_count] * 20)
    rate = Proportion.estimate(groups < correct, groups)
    expected = stats.binomtest(correct, 20, 0.6, alternative="greater")
    assert rate.compute_p_value(0.6) == pytest.approx(expected.pvalue, abs=1e-4)
    wilson = stats.binomtest(correct, 20).proportion_ci(method="wilson")
    assert rate.compute_interval() == pytest.approx(wilson, abs=1e-4)


@pytest.mark.parametrize("sizes", GROUP_SIZES)
@pytest.mark.parametrize("correlation", [0.2, 1])
@pytest.mark.parametrize("accuracy", [0.5, 0.95])
def test_the_interval_of_an_accuracy_covers_it(sizes, correlation, accuracy):
    random, groups = np.random.default_rng(0), make_groups(GROUP_SIZES[sizes])
    limit = stats.norm.ppf(accuracy)
    samples = (draw_normal(random, groups, correlation) < limit for _ in range(300))
    low, high = np.transpose([Proportion.estimate(x, groups).compute_interval() for x in samples])
    # Four uniform groups at 0.5 all agree 1 time in 8, and Wilson's interval then just misses.
    min_coverage = 0.84 if (sizes, correlation, accuracy) == ("few", 1, 0.5) else 0.92
    assert ((low <= accuracy) & (accuracy <= high)).mean() >= min_coverage


def test_images_that_differ_within_their_groups_narrow_the_interval():
    groups = make_groups([20] * 100)
    mixed, uniform = np.arange(2000) % 5 > 0, groups % 5 > 0
    widths = [np.ptp(Proportion.estimate(x, groups).compute_interval()) for x in (mixed, uniform)]
    assert widths[0] < widths[1] / 3


def test_the_running_estimates_equal_the_direct_ones():
    random = np.random.default_rng(0)
    successes, groups = random.random(40) < 0.7, random.integers(0, 7, 40)
    prefixes = [Proportion.estimate(successes[:n], groups[:n]) for n in range(1, 41)]
    thresholds = [Proportion.estimate(np.arange(40) < n, groups) for n in range(41)]
    for running, direct in (
        (Proportion.estimate_by_prefix(successes, groups), prefixes),
        (Proportion.estimate_by_threshold(groups), thresholds),
    ):
        np.testing.assert_allclose(np.transpose(running), direct, atol=1e-12)


@pytest.mark.parametrize("sizes", ["few", "unequal"])
def test_the_interval_of_r2_covers_it(sizes):
    random, groups, covered = np.random.default_rng(0), make_groups(GROUP_SIZES[sizes]), []
    for _ in range(100):
        signal, noise = (draw_normal(random, groups, 0.8) for _ in range(2))
        metrics = REGRESSION.diagnostics.compute_metrics(signal[:, None], signal + noise, groups)
        covered.append(metrics["r2_interval"][0] < 0.5 < metrics["r2_interval"][1])
    assert np.mean(covered) >= 0.92


def test_a_perfect_metric_on_few_groups_has_a_wide_interval():
    groups, tags = make_groups([50] * 6), Multilabel(("a",), (0.5,))
    labels = groups[:, None] < 3
    metrics = tags.diagnostics.compute_metrics(1.0 * labels, labels, groups)
    assert (metrics["mean_average_precision"], metrics["groups"]) == (1, 6)
    assert metrics["mean_average_precision_interval"][0] < 0.5
    metrics = REGRESSION.diagnostics.compute_metrics(1.0 * groups[:, None], 1.0 * groups, groups)
    assert metrics["r2_interval"] == pytest.approx([5 / 6, 1])


def test_the_prediction_interval_covers_new_groups():
    random, groups = np.random.default_rng(0), make_groups([15] * 12)
    radii = [
        REGRESSION.calibrate(np.zeros((180, 1)), labels, False, groups).task.interval
        for labels in random.normal(size=(300, 12))[:, groups]
    ]
    assert 0.9 <= np.mean(2 * stats.norm.cdf(radii) - 1) < 0.94
