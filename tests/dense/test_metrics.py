"""The metrics and thresholds of the dense tasks, against references and simulations."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.metrics import roc_auc_score

from finetune.data.targets import CROWD, DIFFICULT, OBJECT, AnomalyLabel, Mask
from finetune.heads.memory_bank import MemoryBank
from finetune.tasks.anomaly.metrics import summarize_heatmap
from finetune.tasks.anomaly.task import Anomaly
from finetune.tasks.anomaly.threshold import select_threshold
from finetune.tasks.detection import metrics


def to_coco(corners):
    return [*corners[:2], *(corners[2:4] - corners[:2])]


@pytest.mark.parametrize("seed", range(3))
def test_mean_average_precision_is_that_of_pycocotools(seed):
    random, annotations, results, summaries = np.random.default_rng(seed), [], [], []
    for image in range(30):
        origins = random.uniform(0, 0.5, (count := random.integers(8), 2))
        corners = np.hstack([origins, origins + random.uniform(0.1, 0.5, (count, 2))])
        classes, kinds = random.integers(3, size=count), CROWD * (random.random(count) < 0.15)
        rows = random.integers(count, size=3 * count) if count else []
        noisy = np.vstack(
            [corners[rows] + random.normal(0, 0.02, (len(rows), 4)), [0, 0, 0.2, 0.2]]
        )
        confidences = np.sort(random.random(len(noisy), "f4"))[::-1]
        detections = np.column_stack([noisy, confidences, [*classes[rows], 3]])
        summaries.append(metrics.summarize_detections(detections, corners, classes, kinds, 4))
        for box, index, kind in zip(corners, classes, kinds, strict=True):
            ids = {"id": len(annotations) + 1, "image_id": image, "category_id": index}
            annotations.append(
                ids | {"bbox": to_coco(box), "area": 1, "iscrowd": int(kind == CROWD)}
            )
        results += [
            {"image_id": image, "category_id": int(d[5]), "bbox": to_coco(d), "score": d[4]}
            for d in detections
        ]
    reference, images, categories = COCO(), *([{"id": n} for n in range(k)] for k in (30, 4))
    reference.dataset = {"images": images, "categories": categories, "annotations": annotations}
    reference.createIndex()
    evaluation = COCOeval(reference, reference.loadRes(results), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    actual = metrics.compute_metrics("abcd", np.array(summaries), 0.5)
    assert [actual["map50_95"], actual["map50"]] == pytest.approx(evaluation.stats[:2], abs=1e-9)


def test_the_confidence_threshold_maximizes_f1_and_a_difficult_box_counts_neither_way():
    corners = np.array([[n, 0, n + 1, 1] for n in range(7)]) / 10
    confidences = [0.9, 0.8, 0.7, 0.6, 0.4, 0.2]  # correct, unlabeled, difficult, correct, ...
    detections = np.column_stack([corners[[0, 4, 3, 1, 5, 6]], confidences, np.zeros(6)])
    kinds = np.array([OBJECT] * 3 + [DIFFICULT])
    summaries = metrics.summarize_detections(detections, corners[:4], np.zeros(4, int), kinds, 1)[
        None
    ]
    assert metrics.select_confidence(summaries) == pytest.approx(0.5)
    assert summaries[0, metrics.UNLABELED_CONFIDENCE] == pytest.approx(0.8)
    actual = metrics.compute_metrics("a", summaries, 0.5)
    assert [actual[key] for key in ("precision", "recall", "count_error")] == pytest.approx(
        [2 / 3, 2 / 3, 0]
    )


def test_image_and_pixel_auroc_are_those_of_scikit_learn():
    random, task = np.random.default_rng(0), Anomaly(("normal", "anomalous"))
    labels, masks = np.arange(20) % 2, np.zeros((20, 256, 256), np.uint8)
    masks[1::2, 40:90, 30:120] = 1
    heatmaps = random.lognormal(-0.5, 0.2, (20, 1, 1)) + 0.15 * masks
    targets = [
        AnomalyLabel(bool(m.any()), Mask("", {}, m.copy, m.shape, {}, {}) if m.any() else None)
        for m in masks
    ]
    summaries = np.array([*map(summarize_heatmap, heatmaps, targets, strict=True)])
    actual = task.diagnostics.compute_metrics(summaries, labels, np.arange(20))
    assert actual["auroc"] == pytest.approx(roc_auc_score(labels, heatmaps.max((1, 2))))
    assert actual["pixel_auroc"] == pytest.approx(
        roc_auc_score(masks.ravel(), heatmaps.ravel()), abs=0.01
    )


@pytest.mark.parametrize(("count", "group_size"), [(5, 1), (12, 1), (60, 1), (400, 1), (40, 6)])
def test_the_threshold_gives_its_false_positive_rate(count, group_size):
    random, groups = np.random.default_rng(0), np.arange(count).repeat(group_size)
    new_scores = random.lognormal(0, 0.3, 2000)
    thresholds = [
        select_threshold(random.lognormal(0, 0.3, count)[groups], groups, 0.05) for _ in range(200)
    ]
    assert 0.025 < np.mean(new_scores > np.array(thresholds)[:, None]) < 0.075


def create_patches(random, count):
    """Each patch is one of a few patterns, with noise."""
    patches = np.eye(16)[random.integers(6, size=(count, 8, 8))] + random.normal(
        0, 0.05, (count, 8, 8, 16)
    )
    return (patches / np.linalg.norm(patches, axis=-1, keepdims=True)).astype("f4")


def test_the_memory_bank_is_bounded_and_excludes_defective_training_images():
    random = np.random.default_rng(0)
    patches, reads = create_patches(random, 600), []
    patches[:6, 0, 0] = np.eye(16)[-1]  # the same defect in six training images
    bank = MemoryBank.fit(lambda n: reads.append(n) or patches[n], np.arange(600), np.max, 0)
    assert len(bank.patches) <= 8000 and len(reads) <= 3 * 400 + 1
    scores = [bank.compute_distances(patches[n], n).max() for n in range(600)]
    assert min(scores[:6]) > 3 * max(scores[6:])
    # Scores without an image's own entries are those of new images.
    new_scores = [bank.to_head().predict(x).min(-1).max() for x in create_patches(random, 300)]
    assert np.mean(new_scores) == pytest.approx(np.mean(scores[6:]), rel=0.03)
