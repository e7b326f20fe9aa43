"""Diagnostics for multilabel classification."""

from collections.abc import Sequence

import numpy as np

from finetune.data.targets import LABEL_SEPARATOR
from finetune.errors import format_list
from finetune.tasks import diagnostics as base
from finetune.tasks.diagnostics import Baseline, EvaluatedSplit, LabelScores, Weaknesses
from finetune.tasks.intervals import Proportion, count_effective_groups, count_groups
from finetune.tasks.metrics import Metrics

_LOW_F1 = 0.5
_LIKELY_WRONG_ODDS = 30


class MultilabelDiagnostics(base.Diagnostics):
    calibrated_parameter = "thresholds"
    editor = "tags"

    def format_secondary_metrics(self, metrics: Metrics) -> str:
        return f"F1 {metrics['f1']:.3f}"

    def compute_interval(self, split: EvaluatedSplit) -> list[float]:
        """Use Wilson's form with the jackknife's variance. A tag counts its positive groups."""
        groups = split.groups
        counts = [count_effective_groups(groups[mask]) for mask in split.labels.T if mask.any()]
        if not counts or not (jackknife := self._compute_jackknife(split)):
            return [0.0, 1.0]
        count = min(count_effective_groups(groups), len(counts) / np.reciprocal(counts).mean())
        (variance, quantile), metric = jackknife, split.metrics["mean_average_precision"]
        return Proportion(metric, count, variance * count).compute_interval(quantile)

    def compute_baseline(self, split: EvaluatedSplit) -> Baseline:
        """A random ranking of n groups, p of them positive, has the expected average precision

        (p - 1 + H(n) * (n - p) / n) / (n - 1), where H is the harmonic number.
        """
        n = round(count_effective_groups(split.groups))
        p = split.labels.mean(0)[split.labels.any(0)] * n
        chance = (p - 1 + (1 / np.arange(1, n + 1)).sum() * (n - p) / n) / max(n - 1, 1)
        metric = float(chance.mean()) if n > 1 and len(chance) else 1.0
        return Baseline(f"random guessing, which scores {metric:.3f}", metric)

    def find_weaknesses(self, splits: Sequence[EvaluatedSplit]) -> Weaknesses:
        names = self.task.classes
        columns = [(self.task.decode_outputs(s.outputs), s.labels, s.groups) for s in splits]
        predicted, labels, groups = map(np.concatenate, zip(*columns, strict=True))
        true_positives, false_positives = (predicted & labels).sum(0), (predicted & ~labels).sum(0)
        support = labels.sum(0)
        f1 = 2 * true_positives / (true_positives + false_positives + support).clip(1)
        group_counts = np.array([count_groups(groups[has_tag]) for has_tag in labels.T])
        is_weak = (group_counts >= base.MIN_GROUP_COUNT) & (f1 < _LOW_F1)
        weak = [i for i in np.argsort(f1, kind="stable") if is_weak[i]]
        descriptions = (
            f"{names[i]} ({true_positives[i]:,} of {support[i]:,} found, "
            f"{false_positives[i]:,} false positives)"
            for i in weak
        )
        small, sentences = base.find_small_classes("tag", names, group_counts)
        if weak:
            listed = format_list(descriptions, base.MAX_LISTED_CLASSES)
            sentences.insert(0, f"Weak tags, with an F1 under {_LOW_F1}: {listed}.")
        elif not small:
            sentences.insert(0, f"Every tag has an F1 of at least {f1.min() // 0.01 / 100:.2f}.")
        return Weaknesses(sentences, [names[i] for i in weak], small)

    def score_labels(self, outputs: np.ndarray, labels: np.ndarray) -> LabelScores:
        """The odds are the likelihood ratio that one tag, or all, were drawn from their priors."""
        names = self.task.classes
        priors = ((labels.sum(0) + 0.5) / (len(labels) + 1)).astype("f4")
        chunk_odds, reasons, suggestions = [], [], []
        for start in range(0, len(labels), base.CHUNK_SIZE):
            chunk = slice(start, start + base.CHUNK_SIZE)
            p, has_tag = outputs[chunk].astype("f4").clip(1e-6, 1 - 1e-6), labels[chunk]
            ratios = np.where(has_tag, priors / p, (1 - priors) / (1 - p)).astype(float)
            chunk_odds.append((ratios.mean(1) + np.exp(np.log(ratios).sum(1).clip(-50, 50))) / 2)
            for row, i in enumerate(ratios.argmax(1).tolist()):
                claim = "may not show" if has_tag[row, i] else "may also show"
                reasons.append(f"{claim} {names[i]} ({p[row, i]:.0%} likely)")
                corrected = {*np.flatnonzero(has_tag[row]).tolist()} ^ {i}
                suggestions.append(LABEL_SEPARATOR.join(sorted(names[tag] for tag in corrected)))
        odds = np.concatenate(chunk_odds)
        return LabelScores(odds, odds >= _LIKELY_WRONG_ODDS, reasons, suggestions)

    def create_panels(self, split: EvaluatedSplit) -> base.ReportPanels:
        table = base.format_class_table("tag", split.metrics, average_precision="average precision")
        return base.ReportPanels({"F1": self.format_metric(split.metrics["f1"])}, "Tags", table)
