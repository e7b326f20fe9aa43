"""The interface of a head: a model that is fitted on the features of frozen backbones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

if TYPE_CHECKING:
    import keras

type RowReader = Callable[[np.ndarray], np.ndarray]  # row indices (k,) to a new float32 (k, d)


class FeatureBlock(NamedTuple):
    """Adjacent feature columns that are standardized and weighted together."""

    name: str
    widths: Sequence[int]  # the column count of each feature layer
    prior: float  # the block's relative weight before fitting


@dataclass(frozen=True)
class FeatureSet:
    """The features of n samples. They are read on demand, since they may not fit in memory."""

    read: RowReader
    blocks: Sequence[FeatureBlock]  # the layout of the d columns
    labels: np.ndarray  # (n, ...), as the task encodes them
    strata: np.ndarray  # (n,) integers
    groups: np.ndarray  # (n,) integers; cross-validation leaves a group out whole
    is_unseen: np.ndarray | None = None  # (n,); False if the backbone was fine-tuned on the sample
    # The fit on these samples before fine-tuning. Their fine-tuned features have seen the labels,
    # so cross-validation on them cannot select hyperparameters or reveal image sequences.
    frozen_fit: HeadFit[Any] | None = None


class Objective(Protocol):
    """What a head needs to know of its task. `Task` implements it."""

    metric_names: ClassVar[tuple[str, str]]

    def build_label_matrix(self, labels: np.ndarray) -> np.ndarray: ...

    def compute_gradients(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray: ...

    def apply_activation(self, logits: np.ndarray) -> np.ndarray: ...

    def compute_metrics(self, outputs: np.ndarray, labels: np.ndarray) -> Mapping[str, Any]: ...


@dataclass(frozen=True)
class HeadFit[H]:
    """A fitted head, with the results of its cross-validation."""

    head: H
    scores: np.ndarray  # (n, outputs): each sample's, from a head fitted without its group
    groups: np.ndarray  # (n,): the groups that were left out, which may merge those of the input
    summary: dict[str, Any] = field(default_factory=dict)  # stored as `head` in metrics.json
    learning_curve: list[dict[str, float]] = field(default_factory=list)


class Head(Protocol):
    """A function from features of shape (n, d) to scores of shape (n, outputs)."""

    @classmethod
    def fit(
        cls, features: FeatureSet, objective: Objective, l2: float | None = None
    ) -> HeadFit[Self]:
        """Fit a head and cross-validate it by group.

        Args:
            features: The training samples, in an order that is independent of their labels.
            objective: The task whose labels `features` holds.
            l2: The strength of the regularization. With None, the head chooses it.
        """

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return the scores, without TensorFlow."""

    def build_layers(self, features: keras.KerasTensor) -> keras.KerasTensor:
        """Return the scores as built-in Keras layers, which the saved model and exports use."""


class TaskHead(Head, Protocol):
    """A head whose scores are a task's logits. Its last layer is a Dense layer named "head"."""

    def rescale(self, scale: np.ndarray | float, shift: np.ndarray | float) -> Self:
        """Return the head whose scores are `scores * scale + shift`."""

    @classmethod
    def from_model(cls, model: keras.Model) -> Self:
        """Read the head back from a saved model that holds its layers."""
