"""Inference of the task from the source's labels, masks or boxes."""

from collections import Counter

from finetune.data.index import LABELS, Index
from finetune.errors import FinetuneError, format_list
from finetune.tasks import TASKS, Multiclass, Multilabel, Regression, Task
from finetune.tasks.parsing import (
    detect_separator,
    normalize_name,
    parse_list,
    parse_number,
    split_tags,
)

_MAX_CLASS_CODES = 12  # up to this many distinct integers are class codes
_MIN_NUMERIC_FRACTION = 0.8


def resolve_task(index: Index, name: str | None) -> tuple[Task, Index, str]:
    """Return the explicit or inferred task, the index with its targets, and the reason."""
    task_class, reason = (TASKS[name], f"task={name} was set") if name else _infer_task(index)
    task, index = task_class.from_index(index)
    return task, task.parse_targets(index), reason


def _infer_task(index: Index) -> tuple[type[Task], str]:
    if index.annotation != LABELS:
        task = next(task for task in TASKS.values() if task.annotation == index.annotation)
        return task, f"the training data is {index.annotation}"
    labels = Counter(sample.label for sample in index.samples if sample.label)
    if not index.free_text or not labels:
        return Multiclass, "the source gives each image one class"
    if any(parse_list(label) is not None for label in labels):
        return Multilabel, "the labels are lists"
    numbers = {label: n for label in labels if (n := parse_number(label, False)) is not None}
    if sum(labels[label] for label in numbers) >= _MIN_NUMERIC_FRACTION * labels.total():
        return _infer_numeric_task(index, labels, numbers)
    return _infer_text_task(index, labels)


def _infer_numeric_task(
    index: Index, labels: Counter[str], numbers: dict[str, float]
) -> tuple[type[Task], str]:
    if fractions := [label for label, number in numbers.items() if number % 1]:
        return Regression, f"the labels are numbers with fractions, such as {fractions[0]}"
    counts: Counter[float] = Counter()
    for label, number in numbers.items():
        counts[number] += labels[label]
    has_blanks = any(s.label is None and s.row and s.split != "test" for s in index.samples)
    if counts.keys() == {-1, 0, 1} and has_blanks:
        raise FinetuneError(
            f"the labels in {index.origin} are 1, 0, -1 and blank, which could be three classes, "
            'or "yes", "no", "uncertain" and "not mentioned".\n'
            "Add task=multiclass for three classes with the blank rows unlabelled, or replace -1 "
            "and the blanks with 0 or 1."
        )
    is_padded = any(len(label) > 1 and label[0] == "0" and label.isdigit() for label in numbers)
    if len(counts) <= _MAX_CLASS_CODES or is_padded:
        return Multiclass, f"the labels are {len(counts)} integers, taken as codes"
    low, high = min(counts), max(counts)
    if len(counts) > 0.5 * counts.total():
        return Regression, f"the labels are mostly different numbers, from {low:g} to {high:g}"
    raise FinetuneError(
        f"the labels in {index.origin} are {len(counts)} integers from {low:g} to {high:g}, "
        "which could be amounts or the codes of classes.\n"
        "Add task=regression for counts, ages and the like, or task=multiclass for codes."
    )


def _infer_text_task(index: Index, labels: Counter[str]) -> tuple[type[Task], str]:
    """Tags occur in any order. The words of a name ("ace of spades") have fixed positions."""
    separator = detect_separator(labels)
    sets = {tuple(map(normalize_name, split_tags(label, separator))) for label in labels}
    joined = [tags for tags in sets if len(tags) > 1]
    tag_counts = Counter(tag for tags in sets for tag in {*tags})
    if not joined or max(tag_counts.values()) == 1:
        return Multiclass, "each label is one name"
    singletons = {tags[0] for tags in sets if len(tags) == 1}
    # As in "red", "round" and "red round", but not "retriever" and "golden retriever".
    is_composed = sum(singletons.issuperset(tags) for tags in joined) > len(joined) / 2
    movable = {tags[0] for tags in joined} & {tag for tags in joined for tag in tags[1:]}
    is_uneven = max(Counter(map(len, sets)).values()) <= 2 / 3 * len(sets)
    separator_name = "spaces" if separator == " " else f'"{separator}"'
    if (
        separator in ";|"
        or is_composed
        or (len(sets) > len(tag_counts) and len(movable) > len(tag_counts) / 4)
        or (len(sets) > 2 * len(tag_counts) and is_uneven)
    ):
        return Multilabel, f"the labels are {len(tag_counts)} tags, joined by {separator_name}"
    if (
        len(sets) > len(tag_counts)
        and sum(count < 3 for count in labels.values()) > len(labels) / 2
    ):
        examples = format_list((f'"{label}"' for label in labels if separator in label), 3)
        raise FinetuneError(
            f"the labels in {index.origin}, such as {examples}, could be {len(sets)} classes, or "
            f"{len(tag_counts)} tags joined by {separator_name}.\n"
            "Add task=multiclass or task=multilabel."
        )
    return Multiclass, f"each label is one name, though some hold {separator_name}"
