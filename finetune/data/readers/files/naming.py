"""Recognition of split names and generic names in file and directory names."""

import re
from collections.abc import Iterable

from finetune.data.index import SPLIT_NAMES
from finetune.errors import FinetuneError, format_list

PREDICT = "predict"  # a split that is unlabeled, regardless of its subdirectories
IMAGE_DIRECTORIES = "images image imgs img photos pictures jpg jpegimages data".split()  # noqa: SIM905
_GENERIC = {*IMAGE_DIRECTORIES, "dataset", "set", "files", "zip", "tar", "gz", "tgz"}
_GENERIC |= {"all", "to", "for"}
_AUXILIARY = {
    *("sample", "samples", "example", "examples", "docs", "doc", "assets", "figures", "meta"),
    *("preview", "previews", "thumbs", "thumbnails", "extra", "extras", "papers", "results"),
}
_SPLITS = {
    **SPLIT_NAMES,
    "trainval": "train",
    "holdout": "test",
    **dict.fromkeys(("pred", "predict", "prediction", "predictions", "inference"), PREDICT),
    **dict.fromkeys(("unlabeled", "unlabelled", "nolabel"), PREDICT),
}
_SPLIT_WORD = re.compile(rf"({'|'.join(_SPLITS)})(?:set|data|images|imgs|labels|list)?")
_BATCH = re.compile(r"\b(images?|imgs?|photos|part|batch|fold|chunk|shard|set|folder|upload)$")


def split_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def normalize_words(name: str) -> str:
    return " ".join(split_words(name))


def parse_split(name: str) -> str | None:
    """Return the split in a name such as `seg_train`, `TestSet` or `val2017`."""
    text = re.sub(r"\b(train) (val)\w*|\b(no) (label)s?\b", r"\1\2\3\4", normalize_words(name))
    matches = filter(None, map(_SPLIT_WORD.fullmatch, reversed(text.split())))
    return next((_SPLITS[match[1]] for match in matches), None)


def parse_splits(names: Iterable[str]) -> dict[str, str | None]:
    """Map sibling names to splits. `eval` is validation, or test if it is beside `val` only."""
    splits = {name: parse_split(name) for name in names}
    evals = {name for name, split in splits.items() if split == "val" and "eval" in name.lower()}
    rest = {split for name, split in splits.items() if name not in evals}
    return splits | dict.fromkeys(evals, "test") if "val" in rest and "test" not in rest else splits


def parse_path_split(path: str) -> str | None:
    """Return the split of the last component of `path` that names one."""
    return next(filter(None, map(parse_split, reversed(path.split("/")))), None)


def resolve_split(name: str | None) -> str | None:
    """Return the value of `Sample.split` for a parsed split name."""
    return "test" if name == PREDICT else name


def format_splits(names: Iterable[str | None]) -> str:
    text = format_list(filter(None, names))
    return f"splits {text}" if text else "no predefined splits"


def is_split_name(name: str) -> bool:
    """Return True for `test_set`, but not for `test_tube`."""
    words = [word for word in split_words(name) if word not in _GENERIC]
    is_single_term = len(words) == 1 or words in (["no", "label"], ["no", "labels"])
    return is_single_term and bool(parse_split(name))


def is_generic_name(name: str) -> bool:
    """Return True for a name such as `images`, which cannot be a class."""
    return bool(tokens := split_words(name)) and _GENERIC.issuperset(tokens)


def is_batch_name(name: str) -> bool:
    return name[-1:].isdigit() and bool(_BATCH.search(normalize_words(name)))


def is_auxiliary_name(name: str) -> bool:
    return bool(tokens := set(split_words(name)) - _GENERIC) and tokens <= _AUXILIARY


def compile_pattern(setting: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        message = f"data.{setting}={text} is not a regular expression: {error}."
        raise FinetuneError(message) from error


def extract_match(pattern: re.Pattern[str], name: str) -> str | None:
    """Return the first capture group, or the whole match if `pattern` has no group."""
    match = pattern.search(name)
    return match[min(pattern.groups, 1)] if match else None
