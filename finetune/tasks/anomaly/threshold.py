"""The threshold on held-out normal scores that gives a false-positive rate."""

import math

import numpy as np

from finetune.heads.memory_bank import find_outliers
from finetune.tasks.intervals import compute_design_effect

_MIN_SCORE = 1e-4  # identical images have a distance of 0, up to rounding
_MIN_LOG_DEVIATION = 0.05


def count_required_images(rate: float) -> int:
    """A new image exceeds the highest of n scores with a probability of 1 / (n + 1)."""
    return math.ceil(1 / rate - 1 - 1e-9)


def select_threshold(scores: np.ndarray, groups: np.ndarray, rate: float) -> float:
    """Return a conformal quantile, corrected for the groups. Likely defects do not count.

    With too few images for that, it is the prediction bound of a log-normal distribution.
    """
    is_inlier = ~find_outliers(scores)
    scores, groups = scores[is_inlier].clip(_MIN_SCORE), groups[is_inlier]
    count, design_effect = len(scores), compute_design_effect(scores <= np.median(scores), groups)
    rank = math.ceil((1 - rate) * (count + design_effect) - 1e-9)
    if rank <= count:
        # Rounding must not flag the image whose score is the threshold.
        return float(np.sort(scores)[rank - 1]) * (1 + 1e-5)
    from scipy.special import stdtrit

    logs, effective_count = np.log(scores), max(count / design_effect, 3)
    deviation = max(float(logs.std(ddof=min(1, count - 1))), _MIN_LOG_DEVIATION)
    radius = stdtrit(effective_count - 1, 1 - rate) * deviation * math.sqrt(1 + 1 / effective_count)
    return float(max(np.exp(logs.mean() + radius), scores.max() * (1 + 1e-5)))
