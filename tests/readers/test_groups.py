import os
from dataclasses import replace

import pytest

from finetune.data.index import Index, Sample
from finetune.data.readers.groups import assign_groups
from finetune.errors import FinetuneError

COUNT = 96  # images, four of each subject


def create_index(path="{label}/{unique}.jpg", rule=None, **columns):
    """`path` and the columns are templates, or functions of the image's index."""

    def render_template(template, n):
        fields = {"label": "ab"[n // 4 % 2], "subject": n // 4, "view": n % 4, "n": n}
        fields |= {"unique": f"{n * 2654435761 % 16**8:08x}", "letter": chr(97 + n // 4)}
        return str(template(n)) if callable(template) else template.format(**fields)

    samples = [
        Sample(
            f"/data/study1/{render_template(path, n)}".replace("/", os.sep),
            "",
            render_template("{label}", n),
            attributes={
                header: render_template(template, n) for header, template in columns.items()
            },
        )
        for n in range(COUNT)
    ]
    return assign_groups(Index("data", samples), rule)


def get_partition(index):
    first_rows = {}
    return [first_rows.setdefault(s.group or n, n) for n, s in enumerate(index.samples)]


def create_partition(size):
    return [n // size * size for n in range(COUNT)]


@pytest.mark.parametrize(
    "header",
    [
        *("patient_id", "PatientID", "Patient No.", "id_patient", "patient", "lesion_id", "site"),
        *("SUBJECT", "participant-code", "StudyInstanceUID", "anon_patient_id", "case", "video_id"),
    ],
)
@pytest.mark.parametrize("value", ["{subject}", "P{subject:03}"])
def test_repeating_id_column_groups_the_images(header, value):
    index = create_index(**{header: value})
    assert get_partition(index) == create_partition(4)
    assert index.grouping == f'the column "{header}"'


@pytest.mark.parametrize(
    "path",
    [
        "{label}/img{subject}_jpg.rf.{unique}.jpg",
        "{label}/patient{subject:03}_{unique}.jpg",
        "{label}/person{subject}_bacteria_{n}.jpeg",
        "{label}/sub-{subject}_ses-{view}.png",
        "{label}/leftEyePatient{subject}v{view}.png",
        "{label}/P{subject}/{view}.jpg",
        "{label}/{subject}/images/{view}.jpg",
        "{label}/images/subject_{subject}/day{view}/0.jpg",
        "patient{subject}/{label}/{view}.jpg",
        "images/case_{subject}/{view}.jpg",
    ],
)
def test_ids_in_paths_group_the_images(path):
    assert get_partition(create_index(path)) == create_partition(4)


def test_subject_under_several_classes_is_one_group():
    index = create_index(lambda n: f"{'ab'[n // 4 % 2]}/S{n // 8}/{n}.jpg")
    assert get_partition(index) == create_partition(8)


@pytest.mark.parametrize(
    ("columns", "size"),
    [
        ({"lesion_id": lambda n: n // 2, "patient_id": "{subject}"}, 4),
        ({"lesion_id": "{view}", "patient_id": "{subject}"}, 4),  # counted within a patient
        ({"site_id": lambda n: n // 48, "patient_id": "{subject}"}, 4),  # too few to validate on
        ({"site_id": lambda n: n // 8, "patient_id": "{subject}"}, 8),
        ({"lesion_id": "{subject}", "patient_id": lambda n: n // 4 if n < 48 else "NA"}, 4),
    ],
)
def test_several_ids_are_joined_while_enough_groups_remain(columns, size):
    assert get_partition(create_index(**columns)) == create_partition(size)


@pytest.mark.parametrize(
    "source",
    [
        {"sex": lambda n: "mf"[n // 4 % 2], "width": "{subject}00", "license": "{subject}"},
        {"patient_age": "{subject}", "lesion_type": "{letter}", "dose": "0.{subject}1"},
        {"lesion": lambda n: n % 2, "image_id": "{n}", "patient_id": "{n}"},
        {"site": lambda n: ("torso", "head/neck", "palm")[n % 3], "class_group_id": "{subject}"},
        {
            "path": lambda n: (
                f"{'ab'[n // 4 % 2]}/{('1-pug', '2-manx', '3-lab', '4-rex')[n // 4 % 4]}/{n}.jpg"
            )
        },
        {"path": "{label}/IMG_{n:04}.jpg"},
        {"path": "{label}/{label}_{n}.jpg"},
        {"path": "{label}/images/{n}.jpg"},
        {"path": "{label}/batch{view}/{n}.jpg"},
        {
            "path": lambda n: (
                f"{'ab'[n // 4 % 2]}/{('beagle', 'pug', 'manx', 'rex')[n // 4 % 4]}/{n}.jpg"
            )
        },
    ],
)
def test_metadata_counters_and_a_few_subclasses_are_not_groups(source):
    index = create_index(**source)
    assert not any(sample.group for sample in index.samples)
    assert not index.grouping and not index.uncertain_groupings


def test_counter_that_restarts_in_each_class_is_not_a_group():
    for name in ("scan{}.jpg", "{}_jpg.rf.0123456789abcdef.jpg"):
        index = create_index(
            lambda n, name=name: f"{'ab'[n // 4 % 2]}/{name.format(n // 8 * 4 + n % 4)}"
        )
        assert not index.grouping


def test_id_that_is_the_class_is_not_a_group():
    samples = [Sample(f"s{n // 4}/person{n // 4:02}_{n}.jpg", "", f"s{n // 4}") for n in range(40)]
    assert not assign_groups(Index("faces", samples), None).grouping


def test_numbering_that_restarts_in_each_split_does_not_link_the_splits():
    samples = [
        Sample(os.path.join(split, label, f"clip{clip}", f"{n}.jpg"), "", label, split)  # noqa: PTH118
        for split in ("train", "test")
        for label in "ab"
        for clip in range(3)
        for n in range(4)
    ]
    grouped = assign_groups(Index("clips", samples), None).samples
    assert {s.group for s in grouped[:24]}.isdisjoint(s.group for s in grouped[24:])
    assert len({s.group for s in grouped}) == 6


@pytest.mark.parametrize(
    "source", [{"who?": "{letter}"}, {"path": "{label}/{letter}x_{unique}.jpg"}]
)
def test_uncertain_grouping_is_recorded_with_a_rule_that_selects_it(source):
    index = create_index(**source)
    [grouping] = index.uncertain_groupings
    assert get_partition(index) == create_partition(1)
    assert get_partition(create_index(rule=grouping.rule, **source)) == create_partition(4)


def test_many_named_subdirectories_are_uncertain():
    index = create_index("{label}/name{letter}/{unique}.jpg")
    assert not index.grouping and [grouping.rule for grouping in index.uncertain_groupings] == [
        "folder"
    ]


def test_directory_grouping_skips_wrapper_directory():
    index = create_index("{label}/images/name{letter}/{unique}.jpg")
    samples = [replace(sample, group="images") for sample in index.samples]  # as a reader does
    assert get_partition(assign_groups(Index("data", samples), "folder")) == create_partition(4)


def test_none_disables_detection_and_a_rule_must_match():
    index = create_index(rule="none", patient_id="{subject}", who="{letter}")
    assert get_partition(index) == create_partition(1) and not index.uncertain_groupings
    with pytest.raises(FinetuneError, match=r"data.group=\^z does not match"):
        create_index(rule="^z")


@pytest.mark.parametrize(
    "source",
    [
        {"path": "{label}/IMG_{n:06}_BURST00{view}.jpg"},
        {"path": "{label}/10{subject}_visit{view}.jpg"},
        {"path": "{label}/Scan_2023010{view}_{n}.jpg"},
        {"path": "{label}/Video 202{view}-01-15 at {n}.jpg"},
        {"path": "{label}/202{view}/{n}.jpg"},
        {"path": "{label}/2023-01-1{view}/{n}.jpg"},
        {"path": "{label}/10{view}APPLE/{n}.jpg"},
        {"path": "{label}/1{view}0X/{n}.jpg"},
        {"SeriesNumber": "{view}", "visit_id": "{view}"},
    ],
)
def test_ordinals_dates_and_magnifications_are_not_ids(source):
    assert get_partition(create_index(**source)) == create_partition(1)


@pytest.mark.parametrize(
    "path",
    [
        "{label}/P{subject}/study{view}/0.jpg",
        "{label}/{n}_video{subject}.jpg",
        "{label}/0000{view}IMG_BURST201901011200{subject:02}.jpg",
    ],
)
def test_id_beside_a_counter_groups_the_images(path):
    assert get_partition(create_index(path)) == create_partition(4)


def test_superclass_column_is_not_a_group():
    samples = [
        Sample(f"{n}.jpg", "", f"breed{n % 12}", attributes={"animal": "abcdef"[n % 6]})
        for n in range(COUNT)
    ]
    assert not assign_groups(Index("breeds", samples), None).grouping


def test_subject_before_two_trailing_tokens_is_uncertain():
    path = "{label}/SOB_B-14-{letter}-{view}00-{n}.png"
    [grouping] = create_index(path).uncertain_groupings
    assert get_partition(create_index(path, grouping.rule)) == create_partition(4)
