"""Stratified group splits that depend on the images' content, not on a seed or on their order."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from finetune.cache.shards import hash_value
from finetune.data.index import Sample
from finetune.data.linking import group_by_key, link_by_keys

type Group = list[int]  # the rows of the samples that must be in the same split
_MIN_GROUPS_IN_MIXED_STRATUM = 10


@dataclass(frozen=True)
class SplitRule:
    """The fractions to hold out from the training samples. Predefined splits are unchanged."""

    val_fraction: float = 0
    test_fraction: float = 0
    fold: int | None = None
    folds: int = 5
    out_of_fold: bool = False  # whether a linear probe may also train on the validation samples

    def describe(self) -> str:
        if self.fold is not None:
            return f"fold {self.fold} of {self.folds}"
        if self.val_fraction:
            return f"{self.val_fraction:.0%} held out"
        return "cross-validation" if self.out_of_fold else "the predefined split"


def merge_groups(samples: Sequence[Sample], clusters: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return each sample's component under equal digests, `clusters` and `Sample.group`."""
    digests, groups = [sample.digest for sample in samples], [sample.group for sample in samples]
    return link_by_keys(digests, np.asarray(clusters).tolist(), groups)


def assign_splits(
    samples: Sequence[Sample],
    strata: Sequence[str],
    group_indices: np.ndarray,
    rule: SplitRule,
    train_only: Collection[Sample] = (),
) -> list[str]:
    """Return each sample's split. A group with a sample in `train_only` is never held out."""
    assignable = (None, "val") if rule.fold is not None else (None,)
    splits = ["train" if sample.split in assignable else str(sample.split) for sample in samples]
    train_counts = Counter(strata[row] for row, split in enumerate(splits) if split == "train")

    def hash_group(group: Group) -> bytes:
        members = (samples[row] for row in group)
        return min(s.digest if s.group is None else hash_value(s.group) for s in members)

    def hold_out_groups(groups: Sequence[Group], split: str) -> None:
        """Move `groups` to `split`, except one that has a stratum's last training samples."""
        for group in groups:
            counts = Counter(strata[row] for row in group)
            if all(train_counts[stratum] > count for stratum, count in counts.items()):
                train_counts.subtract(counts)
                for row in group:
                    splits[row] = split

    groups = [*group_by_key(range(len(samples)), group_indices.tolist()).values()]
    groups = [group for group in groups if not any(samples[row] in train_only for row in group)]
    groups.sort(key=hash_group)
    # A group that extends into a predefined split stays in training, unless most groups do.
    eligible = [group for group in groups if all(splits[row] == "train" for row in group)]
    remainders = [rows for group in groups if (rows := [n for n in group if splits[n] == "train"])]
    if 2 * len(eligible) < len(remainders):
        eligible = remainders
    for _, ordered in sorted(_stratify_groups(eligible, strata).items()):
        size = sum(map(len, ordered))
        # The two splits grow from opposite ends, so resizing one never shifts the other.
        hold_out_groups(ordered[: _find_split_index(ordered, rule.test_fraction * size)], "test")
        rest = [group for group in reversed(ordered) if splits[group[0]] == "train"]
        if rule.fold is not None:
            bounds = (sum(map(len, rest)) * (rule.fold + n) / rule.folds for n in (0, 1))
            start, stop = (_find_split_index(rest, bound) for bound in bounds)
            hold_out_groups(rest[start:stop], "val")
        elif rule.val_fraction:
            stop = max(1, _find_split_index(rest, rule.val_fraction * size))
            hold_out_groups(rest[:stop], "val")
    return splits


def restore_splits(
    samples: Sequence[Sample], rule: SplitRule, saved_splits: Mapping[bytes, str]
) -> list[str]:
    """Return each sample's split in a saved run. New samples are training samples.

    Only the splits that `rule` generated are restored, since predefined ones may have changed.
    """
    generated = {"val", "test"} - {sample.split for sample in samples}
    if rule.fold is not None:
        generated.add("val")
    restored = {digest: split for digest, split in saved_splits.items() if split in generated}
    return [
        restored.get(sample.digest, "train")
        if sample.split in (None, "train", *generated)
        else str(sample.split)
        for sample in samples
    ]


def _stratify_groups(groups: Sequence[Group], strata: Sequence[str]) -> dict[str, list[Group]]:
    """Assign each group to its most common stratum.

    Strata that have few groups, most of which span several strata, are pooled. Each stratum
    contributes at least one group to validation, so separately they would contribute too many.
    """
    counters = [Counter(strata[row] for row in group) for group in groups]
    group_counts = Counter(stratum for counts in counters for stratum in counts)
    mixed_counts = Counter(stratum for counts in counters if len(counts) > 1 for stratum in counts)
    pooled = {
        stratum
        for stratum, count in group_counts.items()
        if count < min(_MIN_GROUPS_IN_MIXED_STRATUM, 2 * mixed_counts[stratum])
    }
    modes = (max(sorted(counts), key=counts.__getitem__) for counts in counters)
    return group_by_key(groups, ("" if stratum in pooled else stratum for stratum in modes))


def _find_split_index(groups: Sequence[Group], sample_count: float) -> int:
    """Return the number of leading groups whose total size is closest to `sample_count`."""
    sizes = np.array([len(group) for group in groups])
    return int(np.searchsorted(sizes.cumsum() - sizes / 2, sample_count, "right"))


def find_rarest_names(names: Sequence[Sequence[str]]) -> list[str]:
    """Return the rarest of each image's names as its stratum, so that each split has rare ones."""
    counts = Counter(name for image_names in names for name in {*image_names})
    return [min(row, key=lambda name: (counts[name], name), default="") for row in names]
