"""The numbers that the review accepts as a regression label without confirmation."""

from collections.abc import Iterable
from decimal import Decimal
from typing import TypedDict

_MARGIN = 0.25  # beyond each end of the labels' range, as a fraction of its width
_MAX_DECIMALS = 100  # the limit of JavaScript's toFixed


class ValueRange(TypedDict):
    minimum: float  # of the labels
    maximum: float
    low: float  # of the plausible values
    high: float
    decimals: int  # the most decimal places of any label


def compute_value_range(labels: Iterable[str]) -> ValueRange:
    """If all `labels` have one sign, so do the plausible values."""
    values = [Decimal(label).normalize() for label in set(labels)]
    minimum, maximum = float(min(values)), float(max(values))
    margin = _MARGIN * (maximum - minimum)
    decimals = max(-int(value.as_tuple().exponent) for value in values)
    return ValueRange(
        minimum=minimum,
        maximum=maximum,
        low=minimum - margin if minimum < 0 else max(minimum - margin, 0),
        high=maximum + margin if maximum > 0 else min(maximum + margin, 0),
        decimals=min(max(decimals, 0), _MAX_DECIMALS),
    )
