"""The interface of a task: everything that depends on the kind of label."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self, final

import numpy as np

from finetune._internal.layer_spec import LayerSpec, apply_layers
from finetune.data.index import LABELS, Index
from finetune.data.targets import Target
from finetune.errors import FinetuneError, format_list
from finetune.heads.base import TaskHead
from finetune.heads.linear import LinearHead
from finetune.tasks.diagnostics import Diagnostics
from finetune.tasks.explanation import Explainer
from finetune.tasks.metrics import Metrics, Table, format_metrics_table
from finetune.tasks.parsing import locate_label
from finetune.tasks.threshold import Threshold

if TYPE_CHECKING:
    import keras

type Groups = np.ndarray | None  # an integer for each image; None if all images are independent


class Prediction(Protocol):
    """A NamedTuple of `path`, the task's fields, `error` and `unfamiliar` (the OOD flag)."""

    @property
    def path(self) -> str: ...
    @property
    def error(self) -> str | None: ...
    @property
    def unfamiliar(self) -> bool | None: ...
    def _replace(self, *, unfamiliar: bool | None) -> Self: ...
    def _asdict(self) -> dict[str, Any]: ...

    def to_row(self) -> list[object]:
        """Return the values of `Task.get_columns`. The first is written as a label is."""


class Calibration(NamedTuple):
    """The logits are `scores * scale + shift`. `task` holds any other calibrated parameters."""

    task: Task
    scale: np.ndarray | float
    shift: np.ndarray | float


@dataclass(frozen=True)
class Task(ABC):
    """A kind of label. Its fields describe one dataset's labels, and are stored in model.json.

    A subclass sets `name`, `metric_names` and `columns`, and implements the abstract methods.
    Everything after those has a default. For n images and k outputs, the arrays are:

        labels   (n, ...)  the encoded targets
        scores   (n, k)    what the head returns before calibration
        logits   (n, k)    what it returns after calibration
        outputs  (n, k)    the activated logits, which the saved model returns
    """

    classes: tuple[str, ...]  # the names of the k outputs

    name: ClassVar[str]  # the value of the `task` setting
    metric_names: ClassVar[tuple[str, str]]  # the first is the primary metric: at best 1
    columns: ClassVar[tuple[str, ...]]  # of `predict`, between `path` and `error`
    annotation: ClassVar[str] = LABELS  # what the readers look for
    is_dense: ClassVar[bool] = False  # see `DenseTask`
    shared_outputs_class: ClassVar[type | None] = None  # a `SharedOutputs`, for model.weights=RUN
    head: ClassVar[type[TaskHead]] = LinearHead
    output_name: ClassVar[str] = "probabilities"  # in the saved model and its exports
    # Fine-tuning starts from the linear probe's logits times this, so that gradients do not vanish.
    initial_logit_scale: ClassVar[float] = 1.0
    # Whether 1 - the primary metric falls in proportion to the loss, as backbone selection assumes.
    loss_tracks_error: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def from_index(cls, index: Index) -> tuple[Self, Index]:
        """Return the task for the training labels of `index`, and `index` with any corrections."""

    @abstractmethod
    def parse_target(self, label: str) -> Target:
        """Parse a normalized label, such as `str(target)`. Raise ValueError for an invalid one."""

    @abstractmethod
    def encode_targets(self, targets: Sequence[Target]) -> np.ndarray:
        """Return the labels array."""

    @abstractmethod
    def calibrate(
        self, scores: np.ndarray, labels: np.ndarray, balanced: bool, groups: Groups = None
    ) -> Calibration:
        """Fit scores to logits on held-out images. `balanced` is data.class_weights=balanced."""

    @abstractmethod
    def apply_activation(self, logits: np.ndarray) -> np.ndarray:
        """Return the outputs."""

    @abstractmethod
    def describe_activation(self) -> list[LayerSpec]:
        """Return `apply_activation` as built-in Keras layers. The last is named `output_name`."""

    @final
    def build_activation(self, logits: keras.KerasTensor) -> keras.KerasTensor:
        return apply_layers(self.describe_activation(), logits)

    @abstractmethod
    def create_loss(self, label_smoothing: float) -> keras.Loss:
        """Return the fine-tuning loss, a function of the label matrix and the logits."""

    @abstractmethod
    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Return the predicted labels, encoded as `encode_targets` does."""

    @abstractmethod
    def compute_metrics(self, outputs: np.ndarray, labels: np.ndarray) -> Metrics:
        """Return a subclass of `BaseMetrics` that starts with the two `metric_names`."""

    @abstractmethod
    def create_prediction(self, path: str, output: np.ndarray | str, top_k: int = 1) -> Prediction:
        """Return one image's prediction, from its outputs (k,) or else from its error message."""

    # Labels and training

    def describe(self) -> str:
        """Describe the labels, as in "3 classes (a, b, c)"."""
        return f"{self.name} labels ({format_list(self.classes)})"

    def normalize_labels(self, index: Index) -> Index:
        """Return `index` with its labels in the spelling that `parse_target` reads."""
        return index

    def parse_targets(self, index: Index) -> Index:
        """Return `index` with a target for each labelled sample. An invalid label is an error."""
        samples = self.normalize_labels(index).samples
        targets: dict[str | None, Target | None] = {None: None}
        for sample in samples:
            if sample.label not in targets:
                try:
                    targets[sample.label] = self.parse_target(str(sample.label))
                except ValueError as error:
                    raise FinetuneError(
                        f'{locate_label(index, sample)}: "{sample.label}" is not a label for '
                        f"task={self.name} ({error}).\nCorrect it or leave it blank."
                    ) from error
        return replace(index, samples=[replace(s, target=targets[s.label]) for s in samples])

    def build_label_matrix(self, labels: np.ndarray) -> np.ndarray:
        """Return what the head is trained to predict, as float32 of shape (n, k)."""
        return labels.reshape(len(labels), len(self.classes)).astype(np.float32)

    def get_strata(self, targets: Sequence[Target]) -> list[str]:
        """Return each target's stratum for stratified splitting."""
        return [self.name] * len(targets)

    def serialize_target(self, target: Target) -> str:
        """Return the text that scores.npz stores, and `parse_target` reads."""
        return str(target)

    def count_targets(self, targets: Sequence[Target]) -> dict[str, int]:
        """Return the rows of the table that `inspect` prints."""
        return self.count_labels(self.encode_targets(targets))

    def count_labels(self, labels: np.ndarray) -> dict[str, int]:
        """Return the number of images of each label."""
        counts = np.count_nonzero(self.build_label_matrix(labels), axis=0)
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def check_trainable(self, targets: Sequence[Target], skip_reason: str) -> None:  # noqa: B027
        """Raise an error if too few training targets are left after skipping unreadable images."""

    def compute_sample_weights(self, labels: np.ndarray) -> np.ndarray:
        """Return each image's weight under data.class_weights=balanced."""
        raise FinetuneError(f"data.class_weights has no effect with task={self.name}. Omit it.")

    def compute_gradients(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return d log(error) / d scores, for the error by which the head weights its features."""
        errors = scores - self.build_label_matrix(labels)
        return 2 * errors / (np.square(errors).sum() + 1e-12)

    def get_keras_metrics(self) -> list[str]:
        return []

    # Predictions

    def get_columns(self, top_k: int = 1) -> list[str]:
        if top_k > 1:
            raise FinetuneError(f"top_k={top_k} has no effect with task={self.name}. Omit it.")
        return list(self.columns)

    def predict_image(
        self, path: str, output: np.ndarray, size: tuple[int, int], top_k: int
    ) -> Prediction:
        """Return the prediction for an upright image of `size`, which is (width, height)."""
        return self.create_prediction(path, output, top_k)

    def format_prediction(self, prediction: Prediction) -> list[object]:
        return prediction.to_row()

    def format_rows(self, prediction: Prediction) -> list[list[object]]:
        """Return one image's rows in the table of `predict`."""
        return [self.format_prediction(prediction)]

    def to_record(self, prediction: Prediction) -> dict[str, Any]:
        """Return a prediction as JSON."""
        return prediction._asdict()

    def set_min_confidence(self, min_confidence: float) -> Self:
        raise FinetuneError(f"min_confidence has no effect with task={self.name}. Omit it.")

    def summarize_output(self, output: np.ndarray, target: Target) -> np.ndarray:
        """Return what evaluation keeps of one image's outputs."""
        return output

    def format_output(self, output: np.ndarray) -> object:
        """Return the first cell of a scored image's prediction."""
        return self.create_prediction("", output).to_row()[0]

    def get_scored_columns(self) -> list[str]:
        """Return the columns of predictions.csv after `label`."""
        return ["predicted", *self.columns[1:]]

    def format_scored_prediction(self, output: np.ndarray, label: np.ndarray) -> list[object]:
        return self.create_prediction("", output).to_row()

    def format_predicted_labels(self, outputs: np.ndarray) -> list[str]:
        """Return the predictions in the notation of the user's labels."""
        return [str(self.format_output(output)) for output in outputs]

    def count_predictions(self, outputs: np.ndarray) -> dict[str, int]:
        """Return the number of images for each predicted label. Batches' counts must add up."""
        return self.count_labels(self.decode_outputs(outputs))

    def compute_margins(self, logits: np.ndarray) -> np.ndarray:
        """Return how far each image's logits must move to change its prediction.

        Half-precision inference repeats the images with a small margin in float32.
        """
        return np.zeros(len(logits))

    def compute_drift(self, outputs: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Return each image's distance between a model and its export, where 1 is the maximum."""
        return np.abs(outputs - others).max(1)

    def compare_predictions(self, outputs: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Return the mask of the images on which a model and its export agree."""
        return self.compute_distances(*map(self.decode_outputs, (outputs, others))) == 0

    # Evaluation

    def compute_distances(self, labels: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Return each image's distance between two labels arrays: by default, Hamming's."""
        return (labels != others).reshape(len(labels), -1).sum(1)

    def compute_errors(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return each image's error, which ranks predictions.csv and the report's worst images."""
        return np.abs(outputs - self.build_label_matrix(labels)).max(1).astype(float)

    def find_collapsed_prediction(self, predicted: np.ndarray, labels: np.ndarray) -> str | None:
        """Return the one label that a failed model predicts for every image."""
        return None

    def format_summary(self, metrics: Metrics) -> str:
        """Return one line: the primary metric, its interval, other metrics and the sample size."""
        name, image_count = self.metric_names[0], metrics["photos"]
        size = f"{image_count:,} images"
        if (group_count := metrics.get("groups", image_count)) < image_count:
            size += f" in {group_count:,} group{'s' * (group_count != 1)}"
        details = [self.diagnostics.format_secondary_metrics(metrics), size]
        if metrics[name] is None:
            return f"{details[0]} ({size})"
        if interval := metrics.get(f"{name}_interval"):
            details.insert(0, "95% interval {:.3f} to {:.3f}".format(*interval))
        if absent := [c for c, row in metrics.get("per_class", {}).items() if not row["photos"]]:
            details.append(f"leaves out {format_list(absent)}")
        return f"{self.diagnostics.metric_title} {metrics[name]:.3f} ({'; '.join(details)})"

    def format_details(self, metrics: Metrics) -> Table:
        return format_metrics_table(metrics)

    # The verdict, the report, `explain`, `threshold` and `compare`

    @property
    def diagnostics(self) -> Diagnostics:
        return Diagnostics(self)

    @property
    def explainer(self) -> Explainer:
        return Explainer(self.classes)

    def create_threshold(self, label: str, is_inverted: bool) -> Threshold:
        """Return the decision between `label` and the rest. `is_inverted` makes those positive."""
        raise FinetuneError(f"threshold does not support task={self.name}.")

    def set_false_positive_rate(self, rate: float) -> Self:
        """Return the task that `calibrate`s for `rate`."""
        raise FinetuneError(
            f"false_positive_rate has no effect with task={self.name}. Use min_precision."
        )

    def rescale_outputs(self, outputs: np.ndarray, labels: np.ndarray, scale: float) -> np.ndarray:
        """Return the scored `outputs` of the head that a new false-positive rate rescales."""
        raise NotImplementedError

    def reset_threshold(self, output_index: int) -> Self:
        """Return the task for a head in whose bias the threshold of this output is included."""
        return self

    def select_outputs(
        self, outputs: np.ndarray, names: Mapping[str, str]
    ) -> tuple[Self, np.ndarray]:
        """Restrict the task and `outputs` to the classes in `names`, renamed to its values."""
        if list(names) != list(self.classes):
            raise FinetuneError(f"runs with task={self.name} must have the same outputs.")
        return self, outputs

    def rename_target(self, target: Target, names: Mapping[str, str]) -> Target | None:
        """Return `target` for the task of `select_outputs`, or None if that cannot represent it."""
        return target

    def find_changes(self, predicted: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Return the mask of the images whose predicted labels differ between two runs."""
        return self.compute_distances(predicted, others) > 0

    def to_json(self) -> dict[str, Any]:
        return {"task": self.name, **asdict(self)}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        values: dict[str, Any] = {field.name: saved[field.name] for field in fields(cls)}
        return cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in values.items()})


def take_columns(outputs: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `outputs[:, indices]`, without a copy if that is every column in order."""
    return outputs if np.array_equal(indices, range(outputs.shape[1])) else outputs[:, indices]
