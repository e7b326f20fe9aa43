"""Each tag's calibration and threshold."""

import numpy as np

from finetune.tasks.threshold import Threshold, compute_log


class TagThreshold(Threshold):
    def find_positives(self, labels: np.ndarray) -> np.ndarray:
        return labels[:, self.output_index]

    def compute_margins(self, outputs: np.ndarray) -> np.ndarray:
        p = outputs[:, self.output_index].astype(float)
        return compute_log(p) - compute_log((1 - p).clip(6e-8))  # the resolution of float32 at 1

    def shift_outputs(self, outputs: np.ndarray, shift: float) -> np.ndarray:
        shifted = outputs.copy()
        shifted[:, self.output_index] = compute_sigmoid(self.compute_margins(outputs) + shift)
        return shifted


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits.clip(-60, 60)))


def fit_platt_scaling(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit sigmoid(scores * scale + shift) to labels (n, k) by Newton's method; return two (k,).

    A Gaussian prior keeps the slope of a rare tag near 1 for standardized scores.
    """
    scores = scores.astype(np.float32)
    mean, deviation = scores.mean(0), scores.std(0) + 1e-6
    x, positives = (scores - mean) / deviation, labels.sum(0)
    negatives = len(labels) - positives
    targets = np.where(labels, (positives + 1) / (positives + 2), 1 / (negatives + 2)).astype("f4")
    slope, offset = np.zeros(len(mean)), np.log((positives + 0.5) / (negatives + 0.5))
    for _ in range(25):
        p = compute_sigmoid(x * slope.astype("f4") + offset.astype("f4"))
        error, variance = p - targets, p * (1 - p)
        cross = (variance * x).sum(0)
        hessian = [[(variance * x * x).sum(0) + 0.5, cross], [cross, variance.sum(0) + 1e-3]]
        gradient = np.array([(error * x).sum(0) + 0.5 * (slope - 1), error.sum(0)]).T
        step = np.linalg.solve(np.array(hessian).T, gradient[..., None])[..., 0].T
        step /= np.abs(step).max(0).clip(1)
        # A negative slope would reverse a tag's ranking on the evidence of a few images.
        slope, offset = (slope - step[0]).clip(0.1), offset - step[1]
    return (slope / deviation).astype("f4"), (offset - slope * mean / deviation).astype("f4")


def count_positives(output: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return one tag's distinct outputs, descending, and the predicted and true positives there."""
    order = np.argsort(-output, kind="stable")
    last = np.flatnonzero(np.diff(output[order], append=-1))
    return output[order][last], last + 1, labels[order].cumsum()[last]


def select_f1_threshold(output: np.ndarray, labels: np.ndarray) -> float:
    """Return the median of the thresholds within half a standard error of the best F1."""
    values, predicted_positives, true_positives = count_positives(output, labels)
    if not (support := true_positives[-1]):
        return 0.5
    f1 = 2 * true_positives / (predicted_positives + support)
    midpoints = (values + np.append(values[1:], 0)) / 2
    tolerance = 0.5 * np.sqrt(f1.max() * (1 - f1.max()) / support)
    return round(float(np.median(midpoints[f1 >= f1.max() - tolerance])), 6)
