"""Continuing from a run: its head is the prior of the new head, for the outputs that they share.

With w the previous head's fraction of all training images, the logits are

    new + w * project(previous - new),

which is linear in the features, and so again a `LinearHead`. The previous head does not depend on
an image that it was not trained on, so the same formula gives that image's out-of-fold score.
"""

from dataclasses import dataclass, replace

import numpy as np

from finetune._internal.console import log
from finetune.artifacts.saved_run import SavedRun
from finetune.data.dataset import Dataset
from finetune.heads.base import FeatureSet, HeadFit
from finetune.heads.linear import LinearHead
from finetune.heads.ridge import iterate_chunks
from finetune.planning.plan import Plan
from finetune.tasks import Task
from finetune.tasks.base import Calibration
from finetune.tasks.transfer import SharedOutputs
from finetune.training.backbones import load_previous_run

# With fewer of its training images missing from the new data, refitting the head loses nothing.
_MIN_MISSING_FRACTION = 0.1
# With this much data, a head that does not correlate with the labels shares only their names.
_MIN_IMAGES_TO_REJECT, _MAX_WEIGHT_TO_REJECT, _MIN_CORRELATION = 20, 0.9, 0.2


@dataclass(frozen=True)
class Prior:
    run: SavedRun
    outputs: SharedOutputs
    image_count: int  # the images that trained its head, and are not in the new data


@dataclass(frozen=True)
class Blend:
    """The outputs of a head that come from its prior, and the prior's weight in them."""

    outputs: SharedOutputs
    weight: float

    def combine_logits(self, new: np.ndarray, previous: np.ndarray) -> np.ndarray:
        return (new + self.weight * self.outputs.project_logits(previous - new)).astype(np.float32)

    def shrink_calibration(self, calibration: Calibration) -> Calibration:
        return self.outputs.shrink_calibration(calibration, self.weight)


def find_prior(plan: Plan, task: Task, dataset: Dataset) -> Prior | None:
    """Return the prior, unless the plan has none or `dataset` has the images that trained it."""
    if not plan.has_prior:
        return None
    run = load_previous_run(plan.backbones[0])
    total = sum(row["split"] == "train" for row in run.directory.read_split_rows())
    total += run.metrics.get("prior", {}).get("images", 0)
    samples = [*dataset.train, *dataset.val, *dataset.test]
    thumbnails = dataset.image_cache.read_thumbnails(samples)
    missing = total - int(run.read_training_images().contains(samples, thumbnails).sum())
    outputs = SharedOutputs.find(task, run.task)
    is_needed = missing > _MIN_MISSING_FRACTION * total
    return Prior(run, outputs, missing) if outputs and is_needed else None


def match_logits(head: LinearHead, features: np.ndarray, logits: np.ndarray) -> LinearHead:
    """Return `head` with the one scale and the biases that best reproduce `logits` (n, k)."""
    partial = head.predict(features)
    x, y = partial - partial.mean(0), logits - logits.mean(0)
    scale = max(1.0, float(np.vdot(x, y) / (np.vdot(x, x) + 1e-12)))
    return head.rescale(scale, logits.mean(0) - scale * partial.mean(0))


def blend_heads(
    head_fit: HeadFit[LinearHead], previous: LinearHead, prior: Prior, features: FeatureSet
) -> tuple[HeadFit[LinearHead], Blend | None]:
    """Combine the head that was fitted on `features` with `previous`, a head on those columns."""
    outputs, labels = prior.outputs, features.labels
    chunks = iterate_chunks(np.arange(len(labels)))
    logits = np.concatenate([previous.predict(features.read(rows)) for rows in chunks])
    blend = Blend(outputs, outputs.compute_weight(labels, prior.image_count))
    if blend.weight <= _MAX_WEIGHT_TO_REJECT and _is_unrelated(outputs, logits, labels):
        log.info(f"The head of {prior.run.path} does not predict these labels, so it is not used.")
        return head_fit, None
    scores = head_fit.scores.astype(np.float32)
    _, scale, shift = outputs.match_scale(scores, labels, logits)
    new = head_fit.head.rescale(scale, shift)
    head = LinearHead(
        blend.combine_logits(new.kernel, previous.kernel),
        blend.combine_logits(new.bias, previous.bias),
    )
    scores = blend.combine_logits(scores * scale + shift, logits)
    summary = head_fit.summary | {"prior_weight": round(blend.weight, 4)}
    # The learning curve describes the new images alone.
    return replace(head_fit, head=head, scores=scores, summary=summary, learning_curve=[]), blend


def _is_unrelated(outputs: SharedOutputs, logits: np.ndarray, labels: np.ndarray) -> bool:
    x, y = map(outputs.project_logits, (logits, outputs.task.build_label_matrix(labels)))
    if y.any(1).sum() < _MIN_IMAGES_TO_REJECT:
        return False
    x, y = (values[y.any(1) | (len(outputs.indices) == 1)] for values in (x, y))
    x, y = x - x.mean(0), y - y.mean(0)
    return bool(np.vdot(x, y) < _MIN_CORRELATION * np.linalg.norm(x) * np.linalg.norm(y))
