"""Groups of dependent images, from data.group or from ids in columns, directories and names.

A grouping that the data states is applied. One that is only plausible is recorded in the index,
and training measures whether it would change the metric.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from finetune.data.index import NO_GROUPS, Grouping, Index, Sample, normalize_class_name
from finetune.data.linking import join_keys, link_by_keys
from finetune.data.readers.files import naming
from finetune.errors import FinetuneError

# The images of an individual are never independent. Other ids apply if enough groups remain.
_INDIVIDUALS = (
    "patient|subject|participant|person|individual|donor|volunteer|animal|signer|writer"
    "|paciente|paziente|proband|subj|pat|pid|mrn"
)
_SITES = "site|hospital|clinic|center|centre|institution"
_CONTEXTS = (
    "lesion|case|study|exam|accession|series|scan|visit|encounter|slide|wsi|specimen|biopsy"
    f"|{_SITES}|location|session|video|vid|clip|sequence|seq|burst|track|group"
)
_ID_WORDS = "id|ids|uid|uuid|instanceuid|identifier|no|nr|num|number|code|key|name|idx|index|hash"
_ID_COLUMN = re.compile(
    rf"(?:(?P<prefix>id|anon|anonymi[sz]ed) ?)?(?:\w+ )*?"
    rf"(?:(?P<individual>{_INDIVIDUALS})|{_CONTEXTS}) ?(?P<suffix>(?:instance )?(?:{_ID_WORDS}))?"
)
# These are often numbered from 1 within each subject, as in P014/study1.
_ORDINALS = re.compile(r"lesion|study|exam|series|scan|visit|encounter|session|burst", re.I)
_DATE = r"(?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d(?!\d)"
_ID_IN_PATH = [
    re.compile(
        rf"(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))({nouns})[ _-]?(?:id)?[ _-]?{guard}(\d+)", re.I
    )
    for nouns, guard in ((f"{_INDIVIDUALS}|sub", ""), (_CONTEXTS, f"(?!{_DATE})"))
]
# Years, dates, a camera's DCIM directories (100APPLE), magnifications and image sizes.
_NON_ID_DIRECTORY = re.compile(
    r"(19|20)\d\d([-_.]\d\d){0,2}|\d{3}[A-Z_]{5}|(?i:x\d+0|\d+ ?(x\d*|px))|" + _DATE
)
_METADATA = re.compile(
    r"\b(age|sex|gender|race|ethnicity|width|height|size|shape|bytes|channels|resolution|format"
    r"|licen[cs]e|fold|kfold|frame|slice|count|score|confidence|weight|area|[xywh]|[xy]m(in|ax)"
    r"|(sub|super)?(class|category|label|type)|species|genus|breed|diagnosis|dx|grade|target)\b"
)
_DECIMAL = re.compile(r"-?\d*\.\d*[1-9]\d*")
_BODY_SITES = {"torso", "trunk", "head/neck", "face", "back", "chest", "abdomen", "arm", "leg"}
_MISSING = {"", "-", "?", "-1", "na", "n/a", "nan", "none", "null", "unknown", "missing"}
_ROBOFLOW = re.compile(r"(.+?)(?:_(?:jpe?g|png|bmp|webp|tiff?))?\.rf\.[0-9a-z]{6,}", re.I)
# A file name's first one or two tokens, and all but its last one or two. Each matches any name.
_PREFIX_RULES = (
    *(r"^[^-_ .]*", r"^[^-_ .]*.?[^-_ .]*"),
    *(r"^(.+?)(?:[-_ ][^-_ ]*)?$", r"^(.+?)(?:[-_ ][^-_ ]*)?(?:[-_ ][^-_ ]*)?$"),
)
_MIN_ID_VALUES = 5  # fewer plain values under a header such as "lesion" are flags or categories
_MIN_JOINED_GROUPS = 10
_MIN_UNCERTAIN_GROUPS, _MIN_GROUPS_PER_CLASS = 6, 3


def assign_groups(index: Index, rule: str | None) -> Index:
    """Return `index` with the groups that `rule`, the value of data.group, selects or detects."""
    index = replace(index, group_rule=rule)
    if rule == NO_GROUPS:
        return index
    if rule:
        return replace(_apply_rule(index, rule), grouping=f"data.group={rule}")
    samples = [sample for sample in index.samples if sample.label is not None]
    explicit, uncertain = _find_groupings(samples)
    keys, descriptions = _join_groupings(samples, explicit)
    return replace(
        _set_groups(index, keys.get) if keys else index,
        grouping=" and ".join(descriptions),
        uncertain_groupings=_select_plausible_groupings(samples, uncertain, index.free_text),
    )


def get_source_stem(name: str) -> str:
    """Return the stem of a file name, or of the source image that Roboflow made the file from."""
    file_stem = os.path.splitext(os.path.basename(name))[0]  # noqa: PTH119, PTH122
    return match[1] if (match := _ROBOFLOW.fullmatch(file_stem)) else file_stem


def _set_groups(index: Index, get_group: Callable[[str], str | None]) -> Index:
    samples = [replace(sample, group=get_group(sample.name)) for sample in index.samples]
    return replace(index, samples=samples)


def _apply_rule(index: Index, rule: str) -> Index:
    """Apply data.group, unless a reader has already set the groups from a directory or column."""
    groups = {sample.group for sample in index.samples if sample.group}
    if rule == "folder" and all(map(_is_wrapper, groups)):
        keys = _find_subdirectories(index.samples, _split_directories(index.samples)).keys
        if groups and keys:
            return _set_groups(index, keys.get)
        raise FinetuneError(f"data.group={rule} finds no groups in {index.origin}.")
    if groups:
        return index
    if column := _read_columns(index.samples).get(rule):
        return _set_groups(index, column.get)
    keys = _match_names(index.samples, rule)
    if unmatched := [s.name for s in index.samples if s.label and s.name not in keys]:
        raise FinetuneError(
            f"data.group={rule} does not match the name of {unmatched[0]}.\n"
            "Set it to a column name, folder, a regular expression such as '^([^_]+)_', or none."
        )
    return _set_groups(index, keys.get)


def _match_names(samples: Sequence[Sample], rule: str) -> dict[str, str]:
    pattern = naming.compile_pattern("group", rule)
    keys = {s.name: naming.extract_match(pattern, s.name.rpartition(os.sep)[2]) for s in samples}
    return {name: key for name, key in keys.items() if key is not None}


def _read_columns(samples: Sequence[Sample]) -> dict[str, dict[str, str]]:
    columns: dict[str, dict[str, str]] = defaultdict(dict)
    for sample in samples:
        for header, value in (sample.attributes or {}).items():
            if (key := value.strip()).lower() not in _MISSING:
                columns[header][sample.name] = key
    return columns


def _find_groupings(samples: Sequence[Sample]) -> tuple[list[Grouping], list[Grouping]]:
    """Return the explicit groupings, in join order, and the uncertain groupings."""
    individuals, contexts, uncertain = list[Grouping](), list[Grouping](), list[Grouping]()
    for header, keys in _read_columns(samples).items():
        grouping = Grouping(f'the column "{header}"', keys, header)
        text = naming.normalize_words(header)
        match, values = _ID_COLUMN.fullmatch(text), {*keys.values()}
        if _METADATA.search(text) or any(map(_DECIMAL.fullmatch, values)):
            continue
        if match and _are_ids(match, values):
            (individuals if match["individual"] else contexts).append(grouping)
        else:
            uncertain.append(grouping)
    directories = _split_directories(samples)
    stems = {sample.name: get_source_stem(sample.name) for sample in samples}
    paths = {name: "/".join(components) for name, components in directories.items()}
    for pattern, groupings in zip(_ID_IN_PATH, (individuals, contexts), strict=True):
        for location, texts in (("directory", paths), ("file", stems)):
            groupings.append(_find_path_ids(samples, pattern, texts, location))
    subdirectories = _find_subdirectories(samples, directories)
    is_numbered = _are_numbered({*subdirectories.keys.values()})
    is_named = any(item.keys and "directory" in item.description for item in individuals + contexts)
    if _count_groups_per_class(samples, subdirectories) >= 2 and is_numbered and not is_named:
        contexts.append(_qualify_keys_by_split(samples, subdirectories))
    else:
        uncertain.append(subdirectories)
    for rule in _PREFIX_RULES:
        uncertain.append(Grouping("a file name prefix", _match_names(samples, rule), rule))
    versions = {s.name: f"{s.label}/{stems[s.name]}" for s in samples if _ROBOFLOW.search(s.name)}
    contexts.sort(key=lambda grouping: -len({*grouping.keys.values()}))
    return [*individuals, *contexts, Grouping("Roboflow's source names", versions)], uncertain


def _are_ids(header: re.Match[str], values: set[str]) -> bool:
    """Return whether a column that `_ID_COLUMN` matches holds ids, not flags or categories."""
    if _ORDINALS.match(header[0]) and "session" not in header[0] and values <= {*"0123456789"}:
        return False
    if header["prefix"] or header["suffix"]:
        return True
    if all(re.search(r"\d", value) and re.search(r"[^\W\d]", value) for value in values):
        return True
    if re.fullmatch(_SITES, header[0]):
        return _BODY_SITES.isdisjoint(map(str.lower, values))
    is_individual_or_number = bool(header["individual"]) or all(map(str.isdigit, values))
    return " " not in header[0] and len(values) >= _MIN_ID_VALUES and is_individual_or_number


def _are_numbered(names: set[str]) -> bool:
    """Return whether names differ by their digits, as P1 and P2 do, unlike 1-pug and 2-beagle."""
    templates = {re.sub(r"\d+", "#", name) for name in names}
    if all(map(_NON_ID_DIRECTORY.fullmatch, names)):
        return False
    return all("#" in template for template in templates) and 2 * len(templates) <= len(names)


def _split_directories(samples: Sequence[Sample]) -> dict[str, list[str]]:
    """Return the directories of each image below the one that holds all images."""
    split_path = cache(lambda path: path.split(os.sep))  # noqa: PTH206
    components = {s.name: split_path(s.name.rpartition(os.sep)[0]) for s in samples}
    depth = len(os.path.commonprefix([*components.values()]))  # noqa: RUF071
    return {name: directories[depth:] for name, directories in components.items()}


def _find_path_ids(
    samples: Sequence[Sample], pattern: re.Pattern[str], texts: Mapping[str, str], location: str
) -> Grouping:
    matches = {name: match for name, text in texts.items() if (match := pattern.search(text))}
    keys = {name: f"{match[1].lower()}{int(match[2])}" for name, match in matches.items()}
    example = next((match[0] for match in matches.values()), "")
    # In cat/scan1.jpg and dog/scan1.jpg the number only counts the files of a directory.
    is_counter = location == "file" and all(match[0] == match.string for match in matches.values())
    # In P014/study1 and 1043_visit2.jpg it counts within the number that precedes it.
    ordinals = (match for match in matches.values() if _ORDINALS.fullmatch(match[1]))
    parents = {tuple(re.findall(r"\d+", match.string[: match.start()])) for match in ordinals}
    is_counter = is_counter or len(parents) > len({*keys.values()})
    grouping = Grouping(f"ids in {location} names (such as {example})", {} if is_counter else keys)
    return _qualify_keys_by_split(samples, grouping)


def _find_subdirectories(
    samples: Sequence[Sample], directories: Mapping[str, list[str]]
) -> Grouping:
    """Group by the first directory below the class or, without class directories, by the parent."""

    @cache
    def is_ignored_name(name: str) -> bool:
        return naming.is_batch_name(name) or naming.is_split_name(name) or _is_wrapper(name)

    keys = {}
    for sample in samples:
        path = [*map(normalize_class_name, directories[sample.name])]
        start = path.index(sample.label) + 1 if sample.label in path else -1
        if names := [n for n in path[start:] if n != sample.label and not is_ignored_name(n)]:
            keys[sample.name] = names[0]
    example = next(iter(keys.values()), "")
    return Grouping(f"subdirectories (such as {example})", keys, "folder")


def _is_wrapper(name: str) -> bool:
    return naming.is_generic_name(name) and name.isalpha()


def _qualify_keys_by_split(samples: Sequence[Sample], grouping: Grouping) -> Grouping:
    """Make the keys differ by split if the numbering restarts there, as equal file names show."""
    keyed = [sample for sample in samples if sample.name in grouping.keys]
    files = {(grouping.keys[s.name], s.name.rpartition(os.sep)[2], s.split) for s in keyed}
    training = {file[:2] for file in files if file[2] == "train"}
    held_out = [file[:2] in training for file in files if file[2] not in (None, "train")]
    if 2 * sum(held_out) <= len(held_out):
        return grouping
    return grouping._replace(keys={s.name: f"{s.split}/{grouping.keys[s.name]}" for s in keyed})


def _join_groupings(
    samples: Sequence[Sample], groupings: Iterable[Grouping]
) -> tuple[dict[str, str], list[str]]:
    """Join each grouping to those before it, unless that leaves too few groups to validate on."""
    joined, descriptions = Grouping("", {}), list[str]()
    for grouping in groupings:
        is_repeating = 1 < len({*grouping.keys.values()}) < len(grouping.keys)
        if not is_repeating or _is_class_id(samples, grouping):
            continue
        columns = ([item.keys.get(s.name) for s in samples] for item in (joined, grouping))
        pairs = zip(samples, join_keys(*columns), strict=True)
        keys = {sample.name: key for sample, key in pairs if key}
        candidate = Grouping("", keys) if descriptions else grouping
        before, after = (_count_groups(samples, item) for item in (joined, candidate))
        if not descriptions or (before != after and _has_enough_groups(before, after)):
            joined = candidate
            descriptions.append(grouping.description)
    return dict(joined.keys), descriptions


def _count_groups(samples: Sequence[Sample], grouping: Grouping) -> Counter[str | None]:
    """Count the groups of each label, and all groups under None. Unkeyed images are singletons."""
    pairs = {(sample.label, grouping.keys.get(sample.name, sample.name)) for sample in samples}
    counts = Counter(label for label, _ in pairs)
    counts[None] = len({key for _, key in pairs})
    return counts


def _has_enough_groups(before: Counter[str | None], after: Counter[str | None]) -> bool:
    scorable = [sum(count > 1 for count in counts.values()) for counts in (before, after)]
    return after[None] >= min(_MIN_JOINED_GROUPS, before[None]) and scorable[1] >= 0.9 * scorable[0]


def _count_groups_per_class(samples: Sequence[Sample], grouping: Grouping) -> float:
    """Return the mean number of groups of several images in the classes that have any."""
    sizes = Counter(grouping.keys.values())
    pairs = {(s.label, key) for s in samples if sizes[key := grouping.keys.get(s.name, "")] > 1}
    return len(pairs) / max(1, len({label for label, _ in pairs}))


def _is_class_id(samples: Sequence[Sample], grouping: Grouping) -> bool:
    """Return whether the id is the class, as in face identification, or names a superclass."""
    pairs = {(str(s.label), grouping.keys[s.name]) for s in samples if s.name in grouping.keys}
    ids = [[re.findall(r"0*(\d+)", text) or text.lower() for text in pair] for pair in pairs]
    key_by_label = dict(pairs)
    is_coarser = len({*key_by_label.values()}) < len(key_by_label) == len(pairs)
    is_superclass = is_coarser and not re.search(r"\d", "".join(key_by_label.values()))
    return is_superclass or all(label == key for label, key in ids)


def _select_plausible_groupings(
    samples: Sequence[Sample], groupings: list[Grouping], free_text: bool
) -> list[Grouping]:
    """Return the distinct groupings that divide most images into many groups, as subjects do."""
    by_partition: dict[bytes, Grouping] = {}
    for grouping in groupings:
        sizes = sorted(Counter(grouping.keys.values()).values())
        if (
            len(sizes) >= _MIN_UNCERTAIN_GROUPS
            and 2 * sum(size for size in sizes if size > 1) >= len(samples) >= 2 * sizes[-1]
            and (free_text or _count_groups_per_class(samples, grouping) >= _MIN_GROUPS_PER_CLASS)
        ):
            partition = link_by_keys([grouping.keys.get(sample.name) for sample in samples])
            by_partition.setdefault(partition.tobytes(), grouping)
    return [*by_partition.values()]
