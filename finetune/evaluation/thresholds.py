"""Selecting the threshold that meets a required recall or precision with 90% confidence."""

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from finetune.errors import FinetuneError
from finetune.tasks.intervals import Proportion, count_effective_groups

CONFIDENCE = 0.9  # that the requirement holds for new images from the same distribution
_ALPHA = 1 - CONFIDENCE


class ThresholdRule(NamedTuple):
    """The settings of `threshold`: one of the two labels, and at least one of the minimums."""

    label: str | None = None
    other_than: str | None = None
    min_recall: float | None = None
    min_precision: float | None = None

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> ThresholdRule:
        """Read an entry of `thresholds` in metrics.json."""
        return cls(*map(record.get, cls._fields))

    def validate(self) -> None:
        if (self.label is None) == (self.other_than is None):
            raise FinetuneError("threshold needs either label=NAME or other_than=NAME.")
        if not self.minimums:
            raise FinetuneError("threshold needs min_recall= or min_precision=, such as 0.95.")
        for name, minimum in self.minimums.items():
            if not 0 < minimum < 1:
                raise FinetuneError(
                    f"min_{name} must be over 0 and under 1, not {minimum:g}: no number of images "
                    "can show that a model has an error rate of 0."
                )

    @property
    def name(self) -> str:
        return str(self.other_than if self.is_inverted else self.label)

    @property
    def is_inverted(self) -> bool:
        return self.label is None

    @property
    def minimums(self) -> dict[str, float]:
        values = {"recall": self.min_recall, "precision": self.min_precision}
        return {name: minimum for name, minimum in values.items() if minimum is not None}

    @property
    def subject(self) -> str:
        return f'anything but "{self.name}"' if self.is_inverted else f'"{self.name}"'

    def describe(self) -> str:
        minimums = " and ".join(f"a {name} of {value:g}" for name, value in self.minimums.items())
        return f"{minimums} for {self.subject}"

    def is_met(self, is_flagged: np.ndarray, is_positive: np.ndarray, groups: np.ndarray) -> bool:
        """Test whether a threshold that was not selected for this rule meets it."""
        for name, minimum in self.minimums.items():
            if not (mask := is_positive if name == "recall" else is_flagged).any():
                return False
            rate = Proportion.estimate((is_flagged & is_positive)[mask], groups[mask])
            if rate.compute_p_value(minimum) > _ALPHA:
                return False
        return True


def select_cutoff(
    rule: ThresholdRule, margins: np.ndarray, is_positive: np.ndarray, groups: np.ndarray
) -> float:
    """Return the margin above which flagging meets `rule` with the fewest errors. Arrays: (n,)."""
    positive_count, negative_count = int(is_positive.sum()), int((~is_positive).sum())
    group_count = count_effective_groups(groups[is_positive])
    if group_count < (needed := _count_needed_groups(max(rule.minimums.values()))):
        supported = math.floor(100 * _ALPHA ** (1 / group_count)) / 100 if group_count else 0
        note = f": duplicates and groups count once among its {positive_count:,}"
        raise FinetuneError(
            f"{rule.describe()} takes at least {math.ceil(needed):,} independent images of it to "
            f"show, and this run has {int(group_count):,}"
            f"{note * (group_count < positive_count)}.\n"
            "Add images of it and train again"
            + (f", or ask for {supported:g} or less." if supported else ".")
        )
    order = np.argsort(-margins, kind="stable")
    ranked, is_positive, groups = margins[order], is_positive[order], groups[order]
    # Flagging every image is no threshold, so the last index is not among these.
    indices = np.flatnonzero(np.diff(ranked))
    true_positives = is_positive.cumsum()[indices]
    false_negatives, false_positives = positive_count - true_positives, indices + 1 - true_positives
    recall = Proportion.estimate_by_threshold(groups[is_positive])
    recall = Proportion(*(field[true_positives] for field in recall))
    precision = Proportion.estimate_by_prefix(is_positive, groups)
    precision = Proportion(*(field[indices] for field in precision))

    def find_allowed(minimums: dict[str, float]) -> np.ndarray:
        # To be better than chance, the true positive rate must exceed the false positive rate.
        allowed = true_positives * negative_count > false_positives * positive_count
        if "recall" in minimums:
            passed = recall.compute_p_value(minimums["recall"]) <= _ALPHA
            allowed &= np.logical_and.accumulate(passed[::-1])[::-1]
        if "precision" in minimums:
            flagged_ratios = (indices + 1) / positive_count
            allowed &= _test_precision(precision, minimums["precision"], flagged_ratios)
        return np.flatnonzero(allowed)

    if not (allowed := find_allowed(rule.minimums)).size:
        raise _create_unreachable_error(rule, find_allowed)
    costs = false_positives * bool(rule.min_recall) + false_negatives * bool(rule.min_precision)
    best = allowed[np.lexsort(((false_positives + false_negatives)[allowed], costs[allowed]))[0]]
    return float(ranked[indices[best] : indices[best] + 2].mean())


def _count_needed_groups(minimum: float) -> float:
    """Return the number of groups that shows a rate of `minimum`, if none of them has an error."""
    return math.log(_ALPHA) / math.log(minimum)


def _test_precision(
    precision: Proportion, minimum: float, flagged_ratios: np.ndarray
) -> np.ndarray:
    """Mark the thresholds, strictest first, that pass. With CONFIDENCE none of them is false.

    `flagged_ratios` is flagged images per actual positive. Precision is not monotonic, so this is
    fixed-sequence testing: a sequence ends at its first failure. Half of _ALPHA goes to a sequence
    that starts at a ratio of 1/2, where a few wrong labels cannot end it. The rest goes to earlier
    starts, for a model that is precise only where it is most confident; a sequence that reaches
    the next start passes its alpha on (Wiens's fallback procedure).
    """
    needed, p_values = _count_needed_groups(minimum), precision.compute_p_value(minimum)
    # Which thresholds are tested does not depend on which of the flagged images are correct.
    testable = np.flatnonzero(precision.group_count >= needed)
    passed = np.zeros(len(p_values), bool)
    if not testable.size:
        return passed
    starts = np.searchsorted(flagged_ratios[testable], 0.5 / 3.0 ** np.arange(4))
    starts = starts.clip(0, len(testable) - 1)
    earlier = {n for n in starts[1:] if precision.group_count[testable[n]] >= 2 * needed}
    *early, main = sequences = np.split(testable, sorted({*earlier, starts[0]}))[1:]
    carried = 0.0
    for sequence in sequences:
        fraction = 1 if not early else 0.5 if sequence is main else 0.5 / len(early)
        alpha = carried + fraction * _ALPHA
        passed[sequence] = np.logical_and.accumulate(p_values[sequence] <= alpha)
        carried = alpha * passed[sequence[-1]]
    return passed


def _create_unreachable_error(
    rule: ThresholdRule, find_allowed: Callable[[dict[str, float]], np.ndarray]
) -> FinetuneError:
    name, minimum = [*rule.minimums.items()][-1]
    percent = bisect_left(
        range(1, math.ceil(100 * minimum)),
        True,
        key=lambda percent: not find_allowed(rule.minimums | {name: percent / 100}).size,
    )
    lower = f"Ask for a {name} of {percent / 100:g} or less, or t" if percent else "T"
    return FinetuneError(
        f"no threshold gives {rule.describe()} on this run's held-out images, with a margin for "
        f"their number, and does better than guessing.\n{lower}rain a better model: review "
        "suspects.csv, add images or try preset=best."
    )


def count_outcomes(is_flagged: np.ndarray, is_positive: np.ndarray) -> dict[str, float]:
    true_positives = int((is_flagged & is_positive).sum())
    false_positives = int((is_flagged & ~is_positive).sum())
    positive_count, negative_count = int(is_positive.sum()), int((~is_positive).sum())
    return {
        "recall": true_positives / max(positive_count, 1),
        "precision": true_positives / max(true_positives + false_positives, 1),
        "false_alarm_rate": false_positives / max(negative_count, 1),
        "found": true_positives,
        "missed": positive_count - true_positives,
        "false_alarms": false_positives,
        "others": negative_count,
    }
