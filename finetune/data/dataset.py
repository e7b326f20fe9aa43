"""A dataset that is ready for training: decoded, grouped, split and checked."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np

from finetune._internal.console import log, log_warning
from finetune.cache.shards import Cache
from finetune.data.duplicates.clustering import has_identical_conflict
from finetune.data.fingerprints import Fingerprints
from finetune.data.grouping import (
    count_groups,
    has_continuous_targets,
    identify_and_group_images,
    link_samples,
    pool_strata,
)
from finetune.data.image_cache import ImageCache, open_image_cache
from finetune.data.images.decode import Decoder
from finetune.data.index import SPLITS, Index, Sample, get_targets
from finetune.data.linking import group_by_key
from finetune.data.splits import SplitRule, assign_splits, restore_splits
from finetune.data.targets import Target
from finetune.errors import FinetuneError, format_list

_MAX_SKIPPED_FRACTION = 0.1
_MIN_SYSTEMATIC_CONFLICTS = 5  # near-duplicate clusters with mixed labels

type Stratifier = Callable[[Sequence[Target]], list[str]]  # returns each target's stratum


@dataclass(frozen=True)
class Dataset:
    index: Index
    stratify: Stratifier
    image_cache: ImageCache
    train: Sequence[Sample]
    val: Sequence[Sample]
    test: Sequence[Sample]
    unlabeled: Sequence[Sample]
    duplicates: Sequence[Sequence[Sample]]  # the clusters of duplicates and near-duplicates
    groups: Mapping[Sample, int]  # samples with the same group index are held out together
    previous_images: Fingerprints  # the training images of the run in model.weights
    previously_trained: frozenset[Sample]  # the groups with such an image; never scored
    frame_blocks: Sequence[int] = ()  # the size of each contiguous block of video frames

    @property
    def is_continuous(self) -> bool:
        """Whether the targets are numbers or regions, so that a unique one can be predicted."""
        return has_continuous_targets(self.train)

    def get_strata(self, samples: Sequence[Sample]) -> list[str]:
        return self.stratify(get_targets(samples))

    def select_scorable(self, samples: Sequence[Sample]) -> list[Sample]:
        return [sample for sample in samples if sample not in self.previously_trained]

    def get_fingerprints(self, samples: Sequence[Sample]) -> Fingerprints:
        digests = frozenset(sample.digest for sample in samples)
        return Fingerprints(digests, self.image_cache.read_thumbnails(samples))

    @cached_property
    def overlap(self) -> dict[Sample, Sample]:
        """Maps each held-out sample whose group is also in an earlier split to a sample there."""
        partners: dict[int, Sample] = {}
        pairs: dict[Sample, Sample] = {}
        for split in (self.train, self.val, self.test):
            pairs |= {s: partners[self.groups[s]] for s in split if self.groups[s] in partners}
            partners = {self.groups[sample]: sample for sample in split} | partners
        return pairs

    @cached_property
    def conflicts(self) -> list[Sequence[Sample]]:
        """The clusters of near-duplicates whose labels contradict each other.

        A small change can alter a number or a video frame's label, and if most clusters have
        several labels, the transformation (such as a rotation) is the label. In these cases only
        identical images conflict.
        """
        mixed = [cluster for cluster in self.duplicates if len({*get_targets(cluster)}) > 1]
        is_common = len(mixed) >= max(_MIN_SYSTEMATIC_CONFLICTS, len(self.duplicates) / 2)
        is_systematic = is_common and sum(map(len, mixed)) >= len(self.groups) / 4
        if not (is_systematic or self.frame_blocks or self.is_continuous):
            return mixed
        read_thumbnails = self.image_cache.read_thumbnails
        return [
            cluster
            for cluster in mixed
            if has_identical_conflict(read_thumbnails(cluster), [str(s.target) for s in cluster])
        ]

    @cached_property
    def notes(self) -> list[str]:
        """The warnings that affect how far the metrics can be trusted."""
        notes = list(self.index.notes)
        if skipped := self.index.skipped:
            files = (f"{name} ({reason})" for name, reason in sorted(skipped.items()))
            notes.append(f"skipped {len(skipped)} files: {format_list(files, 3)}.")
        if conflicts := self.conflicts:
            names = " = ".join(sample.name for sample in conflicts[0][:3])
            notes.append(f"{len(conflicts)} sets of duplicates have conflicting labels: {names}")
        if self.overlap:
            notes.append(
                f"{len(self.overlap)} held-out images have a near-duplicate, or an image of their "
                "group, in another predefined split. The metrics exclude those that overlap "
                "training; with_overlap in metrics.json includes them."
            )
        return notes

    def log_summary(self) -> None:
        """Log the split sizes, the groups, the near-duplicates and the warnings."""
        sizes = map(len, (self.train, self.val, self.test, self.unlabeled))
        named_sizes = zip((*SPLITS, "unlabeled"), sizes, strict=True)
        counts = ", ".join(f"{size:,} {name}" for name, size in named_sizes if size)
        ignored = f"; {len(self.index.ignored)} other files ignored" if self.index.ignored else ""
        log.info(f"Images: {counts}{ignored}")
        if description := self.describe_groups():
            log.info(f"Groups: {description}. Each stays in one split.")
        if self.duplicates:
            log.info(
                f"Near-duplicates: {sum(map(len, self.duplicates)):,} images in "
                f"{len(self.duplicates):,} sets. Each set stays in one split."
            )
        if count := len(self.previously_trained):
            log.info(f"{count:,} images trained the previous run, and are not scored.")
        for note in self.notes:
            log_warning(note)

    def describe_groups(self) -> str:
        descriptions = []
        if count := len({sample.group for sample in self.groups} - {None}):
            descriptions.append(f"{count:,} from {self.index.grouping}")
        if sizes := self.frame_blocks:
            descriptions.append(f"{len(sizes):,} contiguous blocks of {sum(sizes):,} video frames")
        return "; ".join(descriptions)


def open_dataset(
    index: Index,
    stratify: Stratifier,
    decoder: Decoder,
    rule: SplitRule,
    cache: Cache,
    previous_images: Fingerprints | None = None,
    saved_splits: Mapping[bytes, str] | None = None,
) -> Dataset:
    """Decode, group and split the samples of `index`.

    Args:
        previous_images: The training images of the run in model.weights. They are not held out.
        saved_splits: A saved run's split of each digest, to use instead of a new assignment.
    """
    index = identify_and_group_images(index, decoder, cache)
    training = [sample for sample in index.samples if sample.split in (None, "train")]
    image_cache, index = open_image_cache(index, decoder.fit_to_samples(training), cache)
    check_skipped_fraction(index)
    samples = [sample for sample in index.samples if sample.target is not None]
    # Sorting by content makes the result independent of file names and of the source's format.
    samples.sort(key=lambda sample: (sample.digest, str(sample.target)))

    thumbnails, strata = image_cache.read_thumbnails(samples), stratify(get_targets(samples))
    groups, clusters, blocks = link_samples(samples, thumbnails, strata, index.group_rule)
    previous_images = previous_images or Fingerprints()
    was_trained = np.isin(groups, groups[previous_images.contains(samples, thumbnails)])
    if saved_splits:
        splits = restore_splits(samples, rule, saved_splits)
    else:
        strata = pool_strata(samples, strata, groups.tolist())
        splits = assign_splits(samples, strata, groups, rule, {*compress(samples, was_trained)})
    samples = [replace(sample, split=split) for sample, split in zip(samples, splits, strict=True)]

    by_split, by_cluster = group_by_key(samples, splits), group_by_key(samples, clusters.tolist())
    train, val, test = (tuple(by_split[split]) for split in SPLITS)
    return Dataset(
        index,
        stratify,
        image_cache,
        train,
        val,
        test,
        unlabeled=tuple(sample for sample in index.samples if sample.target is None),
        duplicates=tuple(tuple(cluster) for cluster in by_cluster.values() if len(cluster) > 1),
        groups=dict(zip(samples, groups.tolist(), strict=True)),
        previous_images=previous_images,
        previously_trained=frozenset(compress(samples, was_trained)),
        frame_blocks=[count for block, count in Counter(blocks).items() if block is not None],
    )


def find_measurable_samples(dataset: Dataset, samples: Sequence[Sample]) -> np.ndarray:
    """Return a mask of the samples that cross-validation can score.

    It excludes the only group of a stratum, and the samples that trained the previous run.
    """
    groups = [dataset.groups[sample] for sample in samples]
    strata = pool_strata(samples, dataset.get_strata(samples), groups)
    counts, pairs = count_groups(strata, groups), zip(samples, strata, strict=True)
    return np.array([counts[name] > 1 and s not in dataset.previously_trained for s, name in pairs])


def check_validation(dataset: Dataset, rule: SplitRule) -> None:
    """Raise an error if neither cross-validation nor the validation split can score a sample."""
    if rule.out_of_fold and not rule.val_fraction:
        if find_measurable_samples(dataset, dataset.train).any():
            return
    elif dataset.select_scorable(dataset.val):
        return
    if dataset.previously_trained:
        reason = "The images trained the run in model.weights, so cannot be scored. Add new ones."
    elif groups := dataset.describe_groups():
        reason = (
            f"No class has a second group (groups: {groups}), so validation cannot tell a class "
            "from its one subject.\nAdd images of more subjects. If these images are independent, "
            "or the model is only for these subjects, set data.group=none."
        )
    else:
        reason = "A class needs two distinct images, or with data.group two groups. Add images."
    raise FinetuneError(f"{dataset.index.origin} leaves nothing to validate on.\n{reason}")


def check_skipped_fraction(index: Index) -> None:
    total = len(index.skipped) + len(index.samples)
    if len(index.skipped) > _MAX_SKIPPED_FRACTION * total:
        raise FinetuneError(
            f"{len(index.skipped)} of the {total} images in {index.origin} cannot be read, which "
            f"is over {_MAX_SKIPPED_FRACTION:.0%}.\n{describe_skipped_files(index)}"
        )


def describe_skipped_files(index: Index) -> str:
    counts = Counter(index.skipped.values())
    example = {reason: name for name, reason in index.skipped.items()}
    lines = (f"  {n} x {reason}, such as {example[reason]}" for reason, n in counts.most_common(5))
    return "\n".join(lines) + "\nRepair or remove these files."
