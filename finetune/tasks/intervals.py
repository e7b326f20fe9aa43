"""Confidence intervals whose independent unit is the group, not the image.

`groups` holds one integer for each image. Where every group is one image, the interval of a
proportion is Wilson's, and its one-sided test is Clopper and Pearson's.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from finetune.data.linking import sum_earlier_in_group

Z_95 = 1.96


class Proportion(NamedTuple):
    """A rate of successes over grouped images. The fields are scalars, or arrays of one shape."""

    value: Any
    group_count: Any  # effective: see count_effective_groups
    group_variance: Any  # of one group's rate; the variance of `value` is this over `group_count`

    @classmethod
    def estimate(cls, successes: np.ndarray, groups: np.ndarray, weights: Any = 1.0) -> Self:
        indices = np.unique(groups, return_inverse=True)[1]
        s, f = (np.bincount(indices, weights * x) for x in (successes, ~successes))
        return cls._from_sums(s.sum(), f.sum(), s @ s, s @ f, f @ f)

    @classmethod
    def estimate_by_prefix(cls, successes: np.ndarray, groups: np.ndarray) -> Self:
        """Element i is the estimate from the first i + 1 images."""
        s, f = successes.astype(float), (~successes).astype(float)
        prior_s, prior_f = (sum_earlier_in_group(x, groups) for x in (s, f))
        steps = (s, f, s * (2 * prior_s + 1), s * prior_f + f * prior_s, f * (2 * prior_f + 1))
        return cls._from_sums(*np.cumsum(steps, 1))

    @classmethod
    def estimate_by_threshold(cls, groups: np.ndarray) -> Self:
        """Element i is the estimate from all images, of which the first i are the successes."""
        indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)[1:]
        prior = sum_earlier_in_group(np.ones(len(groups)), groups)
        steps = np.stack([np.ones(len(groups)), 2 * prior + 1, sizes[indices]])
        s, ss, sn = np.pad(steps.cumsum(1), [(0, 0), (1, 0)])
        return cls._from_sums(s, len(groups) - s, ss, sn - ss, sizes @ sizes - 2 * sn + ss)

    @classmethod
    def _from_sums(cls, s: Any, f: Any, ss: Any, sf: Any, ff: Any) -> Self:
        """From the sums over groups of their successes s, failures f, s * s, s * f and f * f."""
        p, squared_sizes = s / (s + f), ss + 2 * sf + ff
        sandwich = ((1 - p) ** 2 * ss - 2 * p * (1 - p) * sf + p**2 * ff) / squared_sizes
        # The sandwich estimate is too low where the few large groups happen to agree with p.
        # The total variance less that within groups is not.
        variance = np.maximum(sandwich, p * (1 - p) - sf / squared_sizes).clip(0)
        return cls(p, (s + f) ** 2 / squared_sizes, variance)

    def compute_interval(self, z: float = Z_95) -> list[float]:
        """The union of two Wilson intervals, which are equal where every group is uniform.

        The first takes the sample size that the variance implies. The second takes the number of
        groups, so that its z**2 terms allow for whole groups unlike any in the sample.
        """
        p, count, variance = self
        implied = count * p * (1 - p) / max(variance, 1e-12) if 0 < p < 1 else count
        counts, variances = np.array([(implied, p * (1 - p)), (count, variance)]).T
        centers = (p * counts + z * z / 2) / (counts + z * z)
        radii = z * np.sqrt(variances * counts + z * z / 4) / (counts + z * z)
        return np.clip([min(p, *centers - radii), max(p, *centers + radii)], 0, 1).tolist()

    def compute_p_value(self, minimum: float) -> np.ndarray:
        """Of the hypothesis that the true rate is under `minimum`.

        It is the beta distribution with the mean and variance of a Bayesian bootstrap over the
        groups and one more group in which every image fails.
        """
        from scipy.special import betainc

        p, count, variance = self
        mean = np.maximum(p * count / (count + 1), 1e-12)
        spread = (count * (variance + (p - mean) ** 2) + mean**2) / (count + 1) / (count + 2)
        concentration = np.maximum(mean * (1 - mean) / spread - 1, 1e-6)
        return betainc(mean * concentration, (1 - mean) * concentration, minimum)


def count_groups(groups: np.ndarray) -> int:
    return len(np.unique(groups))


def count_effective_groups(groups: np.ndarray) -> float:
    """Kish's effective count, sum(size)**2 / sum(size**2): a few large groups outweigh the rest."""
    sizes = np.unique(groups, return_counts=True)[1]
    return float(len(groups) ** 2 / max(int(sizes @ sizes), 1))


def compute_design_effect(successes: np.ndarray, groups: np.ndarray) -> float:
    """The number of these images that give as much evidence as one independent image."""
    p, count, variance = Proportion.estimate(successes, groups)
    dependence = variance / (p * (1 - p)) if 0 < p < 1 else 1
    return max(1, round(float(len(groups) / count * dependence), 6))


def is_clearly_worse(metric: float, other: float, group_count: float) -> bool:
    """Whether a gap between two metrics of 0 to 1 is significant at about the 5% level."""
    low, high = (
        Proportion(p, group_count, p * (1 - p)).compute_interval(z=1.4)
        for p in np.clip([metric, other], 0, 1)
    )
    return low[1] < high[0]


def compute_jackknife(
    statistic: Callable[[np.ndarray], Any], groups: np.ndarray, max_folds: int
) -> tuple[Any, float]:
    """Return the variance of `statistic(mask)`, and the t quantile of its 95% interval.

    Each fold omits whole groups, of which there must be two. The degrees of freedom follow the
    effective number of folds.
    """
    from scipy.special import stdtrit

    distinct, indices = np.unique(groups, return_inverse=True)
    fold_count = min(len(distinct), max_folds)
    folds = np.random.default_rng(0).permutation(len(distinct))[indices] % fold_count
    values = np.array([statistic(folds != fold) for fold in range(fold_count)])
    degrees = max(count_effective_groups(folds) - 1, 1)
    return (fold_count - 1) * values.var(0), float(stdtrit(degrees, 0.975))
