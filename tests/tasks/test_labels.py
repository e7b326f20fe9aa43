"""Reading labels: the inference of the task, spellings, separators and numbers."""

import numpy as np
import pytest

from finetune import FinetuneError
from finetune.data.index import Index, Sample
from finetune.tasks.inference import resolve_task


def read_labels(labels, name=None, free_text=True):
    samples = [Sample(str(n), "", label, row=n + 2) for n, label in enumerate(labels)]
    task, index, _ = resolve_task(Index("labels.csv", samples, free_text=free_text), name)
    return task, [sample.label for sample in index.samples]


@pytest.mark.parametrize("separator", [";", "; ", ",", ", ", "|", " "])
def test_tags_are_split_at_any_common_separator(separator):
    rows = [["hat"], ["coat"], ["bag"], ["hat", "coat"], ["coat", "bag"], ["Hat", "bag"], []]
    task, labels = read_labels([separator.join(row) or None for row in rows])
    assert (task.name, task.classes) == ("multilabel", ("bag", "coat", "hat"))
    assert labels == ["hat", "coat", "bag", "coat;hat", "bag;coat", "bag;hat", ""]


@pytest.mark.parametrize("serialize", [str, lambda row: str(row).replace("'", '"')])
def test_a_list_is_tags_even_if_they_hold_spaces(serialize):
    task, labels = read_labels([serialize(row) for row in (["red hat"], ["red hat", "bag"], [])])
    assert (task.name, labels) == ("multilabel", ["red hat", "bag;red hat", ""])


@pytest.mark.parametrize(
    "names",
    [
        ["golden retriever", "labrador retriever", "pug", "german shepherd"],
        ["rust, severe", "rust, mild", "healthy"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
        ["apple", "rotten apple", "banana", "rotten banana"],
        [
            "joker",
            *(f"{n} of {suit}" for n in range(2, 11) for suit in ("clubs", "hearts", "spades")),
        ],
        ["0", "1", "2", "3", "4"],
        ["1", "1,000", "10"],
        [f"{n:03}" for n in range(40)],
        ["a", "A", "b", "B"],
    ],
)
def test_names_with_separators_and_a_few_codes_are_multiclass(names):
    task, labels = read_labels(names * 3)
    assert (task.name, labels) == ("multiclass", names * 3)


@pytest.mark.parametrize(
    ("labels", "values"),
    [
        (["0.5", "1", "-2.25"], [0.5, 1, -2.25]),
        (["0,5", "1,250", "3"], [0.5, 1.25, 3]),
        (["1,250.5", "2,000", "3.5"], [1250.5, 2000, 3.5]),
        (["0.5", None, "NaN", "1.5", "2", "3", "4"], [0.5, None, None, 1.5, 2, 3, 4]),
        ([str(7 * n) for n in range(30)], [7 * n for n in range(30)]),
    ],
)
def test_fractions_and_mostly_distinct_numbers_are_regression(labels, values):
    task, normalized = read_labels(labels)
    assert task.name == "regression" and [label and float(label) for label in normalized] == values


@pytest.mark.parametrize(
    ("labels", "name", "message"),
    [
        ([str(n) for n in range(18, 60)] * 4, None, "task=regression.*task=multiclass"),
        ([f"{a} {b}" for a in "xyz" for b in "pqr"], None, "task=multiclass or task=multilabel"),
        (["0.5", "1.5", "high", "2", "3", "4"], None, 'row 4: "high" is not a number'),
        (["0.5"] * 4, None, "nothing to learn"),
        (["1,250", "2,500"], "regression", "row 3.*decimals or thousands"),
    ],
)
def test_ambiguous_or_invalid_labels_are_rejected_with_the_cause(labels, name, message):
    with pytest.raises(FinetuneError, match=f"(?s){message}"):
        read_labels(labels, name)


def test_free_text_spellings_are_merged_and_directory_names_are_not():
    spellings = ["daisy", "daisy", "Daisy", "DAISY", "wild rose", "wild rose", "Wild_Rose"]
    assert read_labels(spellings)[1] == ["daisy"] * 4 + ["wild rose"] * 3
    assert read_labels(["1.0", "1", "2.0"])[1] == ["1", "1", "2"]
    assert read_labels(["Cat", "cat"], free_text=False)[0].classes == ("Cat", "cat")


def test_prediction_intervals_cover_90_percent_of_new_values():
    random = np.random.default_rng(0)
    labels = random.normal(50, 10, 4000)
    task, _ = read_labels([repr(float(value)) for value in labels])
    scores = task.build_label_matrix(labels) + random.laplace(0, 0.3, (4000, 1))
    task, scale, shift = task.calibrate(scores[:2000], labels[:2000], False)
    predictions = [
        task.create_prediction("", row)
        for row in task.apply_activation(scores[2000:] * scale + shift)
    ]
    inside = [a.low <= value <= a.high for a, value in zip(predictions, labels[2000:], strict=True)]
    assert np.mean(inside) == pytest.approx(0.9, abs=0.025)
