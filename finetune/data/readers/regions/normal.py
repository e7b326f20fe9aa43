"""Normal images, and any anomalous ones with their masks."""

import re
from dataclasses import replace
from pathlib import Path

from finetune.data.index import NORMAL_IMAGES, Index, Sample
from finetune.data.readers.files import naming
from finetune.data.readers.files.tree import get_parent
from finetune.data.readers.regions.class_names import ClassNames
from finetune.data.readers.regions.masks import attach_masks, pair_masks
from finetune.data.readers.regions.source import RegionSource
from finetune.data.targets import ANOMALOUS, NORMAL
from finetune.errors import FinetuneError, format_list

_NORMAL_NAME = re.compile(
    r"(good|normal|ok|working|healthy|intact|pass(ed)?|negative|(defect|anomaly|fault) ?free"
    r"|(no|non|not|without) ?(defect|anomal|damage|crack|fault)\w*|undamaged)"
    r"( (parts?|images|samples))?"
)


def is_normal_name(name: str) -> bool:
    return bool(_NORMAL_NAME.fullmatch(naming.normalize_words(name)))


def read_normal_images(source: RegionSource) -> Index:
    """A directory's label is its first name that is not a split or a name such as `images`."""

    def get_label(path: str) -> str | None:
        names = [n for n in get_parent(path).split("/") if n and not naming.is_generic_name(n)]
        names = [name for name in names if not naming.is_split_name(name)]
        normal = (n for n in names if is_normal_name(n) or n in (source.config.classes or ()))
        return next(normal, "/".join(names) or None)

    samples = [replace(source.create_sample(p), label=get_label(p)) for p in source.image_paths]
    is_named = source.config.classes or any(is_normal_name(s.label or "") for s in samples)
    if not is_named and is_normal_name(Path(source.tree.root).name):  # the others are batches
        samples = [replace(sample, label=NORMAL) for sample in samples]
    index = label_normal_samples(source.create_index("", samples), source.config.classes)
    by_path = {source.tree.get_path(s.name): s for s in index.samples if s.label == ANOMALOUS}
    pairs = {path: masks for path, masks in pair_masks(source).items() if path in by_path}
    if not pairs:
        return index
    files = [[source.tree.files[mask] for mask in masks] for masks in pairs.values()]
    defective = replace(index, samples=[*map(by_path.__getitem__, pairs)])
    masked = attach_masks(defective, files, ClassNames("", {}, {}), source.config)
    targets = {sample.name: sample.target for sample in masked.samples}
    samples = [
        replace(s, target=targets.get(s.name))
        for s in index.samples
        if s.name not in masked.skipped
    ]
    layout = f"{index.layout}; {len(targets):,} masks"
    return replace(index, samples=samples, skipped=masked.skipped, layout=layout)


def label_normal_samples(index: Index, normal_names: list[str] | None) -> Index:
    """Return `index` with the labels "normal" and "anomalous"."""
    labels = dict.fromkeys(sample.label for sample in index.samples)
    training = {s.label for s in index.samples if s.split in (None, "train")}
    normal: set[str | None] = {name for name in labels if name and is_normal_name(name)}
    has_splits, is_assumed = "train" in {sample.split for sample in index.samples}, False
    if normal_names:
        normal = labels.keys() & normal_names
    elif len(training) == 1 and (not normal or has_splits):
        normal, is_assumed = normal | training, not has_splits
    elif not normal and labels.keys() - {None} in ({"0", "1"}, {"false", "true"}):
        normal = {"0", "false"}
    if not normal and not normal_names:
        raise FinetuneError(
            f"{index.origin} has the classes {format_list(filter(None, labels))}, and none is "
            "known to be normal.\nName the normal ones with data.classes=[NAME]."
        )

    def is_labeled(sample: Sample) -> bool:
        """Test images that are in no directory of their own could be of either kind."""
        return bool(sample.label) or (None in normal and sample.split in (None, "train"))

    samples = [
        replace(sample, label=NORMAL if sample.label in normal else ANOMALOUS)
        for sample in filter(is_labeled, index.samples)
    ]
    layout = naming.format_splits(dict.fromkeys(sample.split for sample in samples))
    if anomalous := [name for name in labels if name and name not in normal]:
        layout += f"; anomalous, and only used to evaluate: {format_list(anomalous)}"
    if ignored := [sample.name for sample in index.samples if not is_labeled(sample)]:
        layout += f"; left out {len(ignored):,} images without a class, such as {ignored[0]}"
    return replace(
        index,
        samples=samples,
        layout=layout,
        ignored=ignored,
        annotation=NORMAL_IMAGES,
        has_assumed_labels=is_assumed,
    )
