"""Diagnostics for multiclass classification."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from finetune.errors import format_list
from finetune.tasks import diagnostics as base
from finetune.tasks.diagnostics import Baseline, EvaluatedSplit, LabelScores, Weaknesses
from finetune.tasks.intervals import Proportion, count_groups
from finetune.tasks.metrics import Metrics

_LOW_RECALL, _HIGH_RECALL = 0.6, 0.95  # weak, and not weak, whatever the other classes have
_RARE_CLASS_RATIO = 3  # the largest class has this many times the images of a rare one
_LIKELY_WRONG_ODDS = 2
_TILE_TITLES = {
    "balanced_accuracy": "balanced",
    "top5_accuracy": "top-5",
    "calibration_error": "calibration error",
}


class MulticlassDiagnostics(base.Diagnostics):
    calibrated_parameter = "temperature"

    def format_secondary_metrics(self, metrics: Metrics) -> str:
        return f"balanced {metrics['balanced_accuracy']:.3f}"

    def _find_correct(self, split: EvaluatedSplit) -> np.ndarray:
        return self.task.decode_outputs(split.outputs) == split.labels

    def compute_interval(self, split: EvaluatedSplit) -> list[float]:
        return Proportion.estimate(self._find_correct(split), split.groups).compute_interval()

    def compute_baseline(self, split: EvaluatedSplit) -> Baseline:
        counts = np.bincount(split.labels)
        majority, accuracy = self.task.classes[counts.argmax()], float(counts.max() / counts.sum())
        description = f'the majority-class baseline ("{majority}"), which scores {accuracy:.3f}'
        weights, chance = 1 / counts[split.labels], 1 / np.count_nonzero(counts)
        balanced = Proportion.estimate(self._find_correct(split), split.groups, weights)
        win = f"balanced accuracy ({balanced.value:.3f} against {chance:.3f})"
        return Baseline(
            description, accuracy, win if balanced.compute_interval()[0] > chance else ""
        )

    def find_weaknesses(self, splits: Sequence[EvaluatedSplit]) -> Weaknesses:
        names = self.task.classes
        columns = [(self._find_correct(split), split.labels, split.groups) for split in splits]
        is_correct, labels, groups = map(np.concatenate, zip(*columns, strict=True))
        support = np.bincount(labels, minlength=len(names))
        true_positives = np.bincount(labels[is_correct], minlength=len(names))
        class_rows = np.split(np.argsort(labels), support.cumsum()[:-1])
        group_counts = np.array([count_groups(groups[rows]) for rows in class_rows])
        recalls = true_positives / support.clip(1)

        def is_weak(i: int) -> bool:
            if group_counts[i] < base.MIN_GROUP_COUNT or recalls[i] >= _HIGH_RECALL:
                return False
            recall = Proportion.estimate(is_correct[class_rows[i]], groups[class_rows[i]])
            return recalls[i] < _LOW_RECALL or recall.compute_interval()[1] < is_correct.mean()

        weak = [i for i in np.argsort(recalls, kind="stable") if is_weak(i)]
        confusions: dict[str, Counter[str]] = defaultdict(Counter)
        for pair in (pair for split in splits for pair in split.metrics["confusions"]):
            confusions[pair["label"]][pair["predicted"]] += pair["photos"]
        descriptions = (
            f"{names[i]} ({true_positives[i]:,} of {support[i]:,} correct, "
            f"most often confused with {confusions[names[i]].most_common(1)[0][0]})"
            for i in weak
        )
        small, sentences = base.find_small_classes("class", names, group_counts)
        if weak:
            listed = format_list(descriptions, base.MAX_LISTED_CLASSES)
            sentences.insert(0, f"Weak classes: {listed}.")
        elif not small:
            sentences.insert(0, "No class is clearly weaker than the rest.")
        is_rare = _RARE_CLASS_RATIO * support[weak[: base.MAX_LISTED_CLASSES]] <= support.max()
        return Weaknesses(sentences, [names[i] for i in weak], small, bool(is_rare.any()))

    def score_labels(self, outputs: np.ndarray, labels: np.ndarray) -> LabelScores:
        """The odds are P(the most probable other class) / P(the label).

        As in confident learning, a label is likely wrong if the other class is as probable as the
        median label. Both classes need a recall over 1/2, or the model is more likely at fault.
        """
        names, chunks = self.task.classes, []
        for start in range(0, len(labels), base.CHUNK_SIZE):
            chunk = slice(start, start + base.CHUNK_SIZE)
            others = outputs[chunk].astype("f4")
            at_labels = np.arange(len(others)), labels[chunk]
            label_p, others[at_labels] = others[at_labels], -1
            chunks.append((label_p.astype(float), others.max(1).astype(float), others.argmax(1)))
        label_p, other_p, other_labels = map(np.concatenate, zip(*chunks, strict=True))
        reasons = [
            f"{names[other]} {p:.0%}, {names[label]} {q:.0%}"
            for other, p, label, q in zip(other_labels, other_p, labels, label_p, strict=True)
        ]
        odds = other_p / label_p.clip(1e-30)
        is_learned = np.bincount(labels, np.where(odds < 1, 1, -1), len(names)) > 0
        is_confident = (other_p >= np.median(label_p)) & (odds >= _LIKELY_WRONG_ODDS)
        return LabelScores(
            odds, is_confident & is_learned[labels] & is_learned[other_labels], reasons
        )

    def create_panels(self, split: EvaluatedSplit) -> base.ReportPanels:
        metrics, class_count = split.metrics, len(self.task.classes)
        tiles = {title: f"{metrics[k]:.3f}" for k, title in _TILE_TITLES.items() if k in metrics}
        matrix = np.zeros((class_count, class_count), np.int32)
        np.add.at(matrix, (split.labels, self.task.decode_outputs(split.outputs)), 1)
        pairs = [tuple(pair.values()) for pair in metrics["confusions"][:10]]
        table = base.format_class_table("class", metrics)
        return base.ReportPanels(tiles, "Classes", table, matrix, pairs)
