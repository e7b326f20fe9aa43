"""What training returns, for the run directory to store."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from PIL import Image

from finetune.artifacts.label_issues import LabelIssue, LabelQuery
from finetune.artifacts.scores import SplitScores
from finetune.data.fingerprints import Fingerprints
from finetune.data.index import Sample

if TYPE_CHECKING:
    from finetune.artifacts.network import Network


@dataclass(frozen=True)
class TrainingResult:
    network: Network
    scores: Mapping[str, SplitScores]  # `val`, then `test` and `unlabelled` where there are any
    out_of_fold: bool  # whether `val` holds the out-of-fold scores of the training images
    backbone_images: Fingerprints  # those that the backbone was fine-tuned on
    head_images: Fingerprints  # the other training images
    metrics: dict[str, Any]
    label_issues: Sequence[LabelIssue]  # the likeliest wrong label first
    learning_curve: list[dict[str, float]]  # the linear probe's metric by training set size
    label_queries: Sequence[LabelQuery] = ()  # the most informative unlabeled image first
    # Of a dense task: draws a scored sample's target and prediction over its preview.
    draw_overlay: Callable[[Sample, Image.Image], Image.Image] | None = None
