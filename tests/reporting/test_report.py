"""The report in a real browser, from a file and with no network."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import finetune
from finetune._internal.files import open_text_output, write_csv
from finetune.reporting.matrix_cells import MAX_CELL_COUNT, MAX_IMAGE_COUNT, select_matrix_cells
from finetune.training.feature_cache import FeatureCache
from tests.helpers import (
    CLASS_COLORS,
    create_class_directories,
    create_image,
    read_csv_rows,
    run_cli,
    save_image,
)

MARKUP = "<img src=x onerror=alert(1)>"
PHONE_VIEWPORT = {"width": 390, "height": 664}


@pytest.fixture
def open_report(browser):
    """Return a function that opens a run's review. A request, dialog or error fails the test."""
    context, failures = browser.new_context(offline=True), []

    def open_page(run, viewport=None):
        page, url = context.new_page(), run.directory.report.as_uri()
        for event in ("pageerror", "dialog", "console"):
            page.on(event, failures.append)
        page.on("request", lambda request: request.url == url or failures.append(request))
        page.set_default_timeout(10_000)
        if viewport:
            page.set_viewport_size(viewport)
        page.goto(url)
        page.evaluate("workspace.scrollIntoView()")
        return page

    yield open_page
    context.close()
    assert not failures


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def download_corrections(page, run, use_mouse=False):
    with page.expect_download() as download:
        page.click("#save") if use_mouse else page.keyboard.press("s")
    download.value.save_as(run.path / download.value.suggested_filename)
    return {
        Path(row["path"]).name: row["label"] for row in read_csv_rows(run.directory.corrections)
    }


def retrain_from_report(page, output):
    """Run the command that the review shows."""
    args = shlex.split(page.inner_text("#review .command code"))
    run_cli(*args[3:], f"hydra.run.dir={output}")
    return finetune.load(output)


def read_split_labels(run):
    return {Path(row["path"]).name: row["label"] for row in run.directory.read_split_rows()}


def test_labels_are_corrected_by_keyboard_saved_and_trained_with(
    train_tiny_model, open_report, tmp_path
):
    root = create_class_directories(tmp_path / "my images", 15)
    for n in range(3):
        save_image(create_image([7, n], CLASS_COLORS["red"]), root / "blue" / f"wrong{n}.png")
    page = open_report(run := train_tiny_model(data=root))
    first, second, third = (
        Path(row["path"]).name for row in read_csv_rows(run.directory.label_issues)[:3]
    )
    assert {first, second, third} == {"wrong0.png", "wrong1.png", "wrong2.png"}
    assert page.inner_text("#path") == f"blue/{first}"
    assert page.locator("#preview").bounding_box()["height"] > 400
    press_keys(page, "a", "k", "u", "d", "k", *["ArrowLeft"] * 3, "d", "u")
    page.reload()
    assert page.inner_text("#counts").startswith("1 relabelled, 1 dropped, 1 kept")
    assert download_corrections(page, run) == {first: "red", second: ""}
    before = run.directory.corrections.read_bytes()

    page = open_report(again := retrain_from_report(page, "again"))
    assert read_split_labels(again)[first] == "red" and second not in read_split_labels(again)
    assert page.inner_text("#path") == f"blue/{third}"
    press_keys(page, "r", "g", "r", "Enter")
    assert download_corrections(page, again) == {first: "red", second: "", third: "green"}
    train_tiny_model(data=root, output=run.path)
    run_cli("resume", f"run={run.path}")
    assert run.directory.corrections.read_bytes() == before


def test_unlabelled_images_are_labelled_and_trained_on_without_a_backbone_pass(
    train_tiny_model, open_report, tmp_path, monkeypatch
):
    root = create_class_directories(tmp_path / "images", 5)
    for n, color in enumerate([*CLASS_COLORS.values()] * 6):
        save_image(create_image([9, n], color), root / f"no_label/clear{n}.png")
    save_image(create_image(9, (115, 70, 120)), root / "no_label/purple.png")
    page = open_report(run := train_tiny_model(data=root))
    assert "19 unlabelled images" in page.inner_text("#review h2")
    assert (page.inner_text("#path"), page.inner_text("#label")) == (
        "no_label/purple.png",
        "no label",
    )
    press_keys(page, "r", "r", "e", "d", "Enter")
    second, suggestion = Path(page.inner_text("#path")).name, page.inner_text("#suggested")
    press_keys(page, "a", "k", "ArrowLeft")
    assert page.inner_text("#decision") == "Skipped"
    assert download_corrections(page, run) == {"purple.png": "red", second: suggestion}

    monkeypatch.setattr(FeatureCache, "compute", lambda *_: pytest.fail("the backbone ran again"))
    page = open_report(again := retrain_from_report(page, "again"))
    labels = read_split_labels(again)
    assert (len(labels), labels["purple.png"], labels[second]) == (17, "red", suggestion)
    assert "17 unlabelled images" in page.inner_text("#review h2")


def test_user_text_is_escaped_in_the_page_its_script_and_the_file(
    train_tiny_model, open_report, tmp_path
):
    formula, script = '=SUM(1,"é")', "</script><script>alert(1)</script>"
    labels = dict(zip(CLASS_COLORS, (MARKUP, formula, script), strict=True))
    paths = sorted(create_class_directories(tmp_path, 12).glob("*/*"))
    rows = [(str(path), labels[path.parent.name]) for path in paths]
    rows.append(
        (
            str(save_image(create_image(7, CLASS_COLORS["green"]), tmp_path / '<b>"a", b.png')),
            MARKUP,
        )
    )
    table = tmp_path / "labels.csv"
    with open_text_output(table) as file:
        write_csv(file, [("path", "label"), *rows])
    page = open_report(run := train_tiny_model("task=multiclass", data=table))
    assert (page.inner_text("#label"), page.inner_text("#suggested")) == (MARKUP, formula)
    assert script in page.inner_text(".matrix") and page.locator("script").count() == 2
    page.click(
        '.matrix [data-cell="{}"]'.format(
            ",".join(str(run.classes.index(name)) for name in (MARKUP, formula))
        )
    )
    assert MARKUP in page.inner_text("#cell-title")
    assert '<b>"a", b.png' in page.inner_text("#cell-images")
    press_keys(page, "Escape")
    page.click("nav >> text=Label issues")
    page.click("#accept")
    assert download_corrections(page, run) == {'<b>"a", b.png': f"'{formula}"}
    assert read_split_labels(retrain_from_report(page, "again"))['<b>"a", b.png'] == f"'{formula}"
    assert MARKUP not in run._repr_html_() and "&lt;img" in run._repr_html_()


def test_an_image_inside_an_archive_is_shown_and_corrected(train_tiny_model, open_report, tmp_path):
    root = create_class_directories(tmp_path / "images", 12)
    save_image(create_image(7, CLASS_COLORS["red"]), root / "blue/wrong.png")
    page = open_report(run := train_tiny_model(data=shutil.make_archive(str(root), "zip", root)))
    assert page.evaluate("preview.naturalWidth / preview.naturalHeight") == 48 / 40
    press_keys(page, "a")
    download_corrections(page, run)
    assert read_split_labels(retrain_from_report(page, "again"))["wrong.png"] == "red"


def write_label_table(root, label, wrong):
    """Write a table of images that are labelled by their color, and one with a wrong label."""
    paths = sorted(create_class_directories(root, 15).glob("*/*"))
    lines = [f'{path},"{label[path.parent.name]}"\n' for path in paths]
    lines.append(
        f'{save_image(create_image(7, CLASS_COLORS["blue"]), root / "wrong.png")},"{wrong}"\n'
    )
    (root / "labels.csv").write_text("path,label\n" + "".join(lines))
    return root / "labels.csv"


@pytest.fixture(scope="module")
def train_shared_run(tiny_model_overrides, tmp_path_factory):
    def run_training(data, *overrides):
        overrides = [*tiny_model_overrides[1:], *overrides]
        return finetune.train(data, "keras", overrides, output=tmp_path_factory.mktemp("run"))

    return run_training


@pytest.fixture(scope="module")
def tags_run(train_shared_run, tmp_path_factory):
    labels = {"blue": "cold", "green": "cold,leaf", "red": "warm"}
    table = write_label_table(tmp_path_factory.mktemp("tags"), labels, "cold,warm")
    return train_shared_run(table, "task=multilabel")


@pytest.fixture(scope="module")
def counts_run(train_shared_run, tmp_path_factory):
    labels = {"blue": "3", "green": "50000", "red": "100000"}
    table = write_label_table(tmp_path_factory.mktemp("counts"), labels, "123456")
    return train_shared_run(table, "task=regression")


@pytest.fixture(scope="module")
def classes_run(train_shared_run, tmp_path_factory):
    """Twelve classes in three colors, so many are confused. Some file names are long."""
    root = tmp_path_factory.mktemp("classes")
    names = ["t-shirt", "café", "jacket", *(f"a long class name {n}" for n in range(9))]
    colors = dict(zip(names, [*CLASS_COLORS.values()] * 4, strict=True))
    create_class_directories(root / "train", 8, colors=colors)
    create_class_directories(root / "test", 3, seed=1, colors=colors)
    for path in sorted(root.glob("train/*/*"))[::2]:
        path.rename(path.with_stem(path.stem + "_long" * 30))
    return train_shared_run(root)


def test_tags_are_edited_and_an_image_may_be_left_with_none(tags_run, open_report):
    page = open_report(run := tags_run)
    assert {"precision", "recall", "leaf"} <= {*page.inner_text("#detail").split()}
    assert (page.inner_text("#path"), page.inner_text("#suggested")) == ("wrong.png", "cold")
    press_keys(page, "r", "w", "Enter", "l", "Enter", "Enter", "r")
    other = Path(page.inner_text("#path")).name
    while page.locator("#chosen button").count():
        page.click("#chosen button")
    page.click("#editor >> text=OK")
    download_corrections(page, run)
    labels = read_split_labels(again := retrain_from_report(page, "again"))
    assert (labels["wrong.png"], labels[other]) == ("cold;leaf", "")
    assert again.classes == ["cold", "leaf", "warm"]


def test_numbers_are_plotted_and_only_a_number_is_accepted(train_tiny_model, open_report, tmp_path):
    table = write_label_table(tmp_path, {"blue": "-1,5", "green": "2,5", "red": "7,5"}, "12,5")
    page = open_report(run := train_tiny_model(data=table))
    assert page.locator(".scatter circle").count() == run.metrics["val"]["photos"] > 40
    press_keys(page, "r", "x", "Enter")
    assert "not a number" in page.inner_text("#hint")
    page.fill("#query", "-1,25")
    press_keys(page, "Enter")
    assert download_corrections(page, run) == {"wrong.png": "-1.25"}
    assert read_split_labels(retrain_from_report(page, "again"))["wrong.png"] == "-1.25"


def test_a_thousand_classes_make_a_small_page_and_any_is_found_by_typing(
    train_tiny_model, open_report
):
    colors = [(n % 10 * 25, n // 10 % 10 * 25, n // 100 * 25) for n in range(1000)] * 2
    images = [create_image(n, color, (16, 16)) for n, color in enumerate(colors)]
    labels = [f"kind{n % 1000}" for n in range(2000)]
    page = open_report(run := train_tiny_model("data.test_fraction=0", data=(images, labels)))
    assert run.directory.report.stat().st_size < 1e6
    assert all(text in page.inner_text("body") for text in ("top-5", "Most confused pairs"))
    press_keys(page, "r", *"987", "Enter")
    assert [*download_corrections(page, run).values()] == ["kind987"]
    label, predicted, _ = run.metrics["val"]["confusions"][0].values()
    size = page.locator("#heatmap").bounding_box()["width"] / 1000
    x, y = ((run.classes.index(name) + 0.5) * size for name in (predicted, label))
    page.click("#heatmap", position={"x": x, "y": y})
    # A pixel spans several cells.
    shown = [*map(run.classes.index, re.findall(r"kind\d+", page.inner_text("#cell-title")))]
    assert shown == pytest.approx([*map(run.classes.index, (label, predicted))], abs=5)
    page.click("#cell >> text=Close")
    page.click(".list [data-cell]")
    assert page.inner_text("#cell-title") == f"Labelled {label}, predicted {predicted}"
    assert page.locator("#cell img").count()
    assert "finetune.train(" in page.inner_text("#review .command code")
    assert "no better" in page.inner_text("#verdict") and "predict" not in page.inner_text(
        "#verdict"
    )


def test_a_fine_tuned_run_shows_its_epochs_overlap_skipped_files_and_times(
    train_tiny_model, open_report, tmp_path
):
    create_class_directories(tmp_path / "train", 10)
    create_class_directories(tmp_path / "val", 3, seed=1)
    original = tmp_path / "train/red/red0_3.png"
    copy = save_image(Image.open(original).resize((96, 80)), tmp_path / "val/red/copy.jpg")
    (tmp_path / "train/red/broken.png").write_text("not an image")
    page = open_report(run := train_tiny_model("train.epochs=2", data=tmp_path))
    assert run.metrics["near_duplicates"] == [[str(copy), str(original)]]
    text = page.inner_text("body")
    shown = ("Accuracy by epoch", "Loss by epoch", "val/red/copy.jpg", "Skipped files", "images/s")
    assert [phrase for phrase in (*shown, "finetune explain") if phrase not in text] == []
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")


def get_actions(page):
    """Return the action of each decided image, by its index in the review."""
    actions = page.eval_on_selector_all("#strip button", "all => all.map(b => b.dataset.action)")
    return {index: action for index, action in enumerate(actions) if action}


def get_image_name(page):
    return Path(page.inner_text("#path")).name


def select_image(page, index):
    page.locator("#strip button").nth(index).click()


def type_label(page, text):
    page.keyboard.press("r")
    page.fill("#query", text)


def test_a_matrix_cell_shows_its_images(classes_run, open_report):
    page, classes = open_report(classes_run), classes_run.classes
    cells = {}
    for row in read_csv_rows(classes_run.directory.predictions):
        if row["split"] == "test":
            name = "/".join(Path(row["path"]).parts[-3:])
            cells.setdefault((row["label"], row["predicted"]), set()).add(name)
    assert page.locator(".matrix button").count() == len(cells)
    for is_correct in (True, False):
        label, predicted = next(pair for pair in cells if (pair[0] == pair[1]) == is_correct)
        row = page.locator(".matrix tbody tr").nth(classes.index(label))
        row.locator("td").nth(classes.index(predicted)).click()
        assert {*page.locator("#cell figcaption").all_inner_texts()} == cells[label, predicted]
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")
        page.evaluate("workspace.scrollIntoView()")
        press_keys(page, "d", "Escape")
    assert not page.is_visible("#cell") and not get_actions(page)


@pytest.mark.parametrize("class_count", [2, 16, 1000])
def test_the_matrix_embeds_a_bounded_number_of_images_and_favors_confusions(class_count):
    random, count = np.random.default_rng(0), 50_000
    labels, predicted = random.integers(class_count, size=(2, count))
    labels[:100], predicted[:100], errors = 1, 0, random.random(count)
    cells = select_matrix_cells(range(count), labels, predicted, errors)
    assert len(cells) == min(class_count**2, MAX_CELL_COUNT)
    assert sum(len(cell.samples) for cell in cells) == MAX_IMAGE_COUNT
    assert all(cell.samples for cell in cells[:256])
    label, prediction, image_count, samples = cells[0]
    rows = np.flatnonzero((labels == label) & (predicted == prediction))
    assert label != prediction and image_count == len(rows) and len(samples) > 1
    assert samples == sorted(rows, key=lambda row: -errors[row])[: len(samples)]


def test_undo_reverts_the_decision_that_it_is_shown_beside(classes_run, open_report):
    page = open_report(classes_run)
    press_keys(page, "d", "k", "d", "k", "d")
    select_image(page, 0)
    page.click("#undo")
    assert get_actions(page) == {1: "keep", 2: "drop", 3: "keep", 4: "drop"}
    press_keys(page, "ArrowRight", "u")
    assert get_actions(page) == {2: "drop", 3: "keep", 4: "drop"}
    page.click("text=Undo image 5")
    press_keys(page, "u")
    assert get_actions(page) == {2: "drop"}


def test_an_edited_tag_is_recorded_however_the_editor_is_left(tags_run, open_report):
    page, names, tags = open_report(tags_run), [], ("desert", "trees", "sky", "river")
    for index, exit_selector in enumerate(("#editor >> text=OK", "#forward", "#strip button")):
        select_image(page, index)
        names.append(get_image_name(page))
        type_label(page, tags[index])
        if index == 1:
            press_keys(page, "Enter")
        page.click(exit_selector)
        assert not page.is_visible("#editor")
    select_image(page, 3)
    type_label(page, "cancelled")
    press_keys(page, "Enter", "Escape", "ArrowRight")
    names.append(get_image_name(page))
    type_label(page, tags[3])
    corrections = download_corrections(page, tags_run, use_mouse=True)
    assert [*corrections] == names
    assert all(tag in corrections[name] for tag, name in zip(tags, names, strict=True))


def test_separators_split_typed_tags_and_ok_never_removes_one(tags_run, open_report):
    page = open_report(tags_run)
    for text, expected in (
        ("desert, trees", ["cold", "desert", "trees", "warm"]),
        ("LEAF; Cold|sky,", ["cold", "leaf", "sky", "warm"]),
        ("leaf cold", ["cold", "leaf", "warm"]),
        ("palm tree", ["cold", "palm tree", "warm"]),
    ):
        type_label(page, text)
        press_keys(page, "Enter")
        assert sorted(page.locator("#chosen button").all_inner_texts()) == expected
        press_keys(page, "Escape")
    type_label(page, "cold")
    page.click("#editor >> text=OK")
    assert get_actions(page) == {0: "keep"}


def test_the_buttons_stay_in_position_from_image_to_image(classes_run, open_report):
    page, boxes, name_lengths = open_report(classes_run), [], []
    for _ in range(8):
        boxes.append(page.locator("#accept").bounding_box())
        name_lengths.append(len(get_image_name(page)))
        press_keys(page, "a")
    assert max(name_lengths) > 150 > min(name_lengths) and all(box == boxes[0] for box in boxes)


def test_an_unseen_image_is_never_decided(classes_run, open_report):
    page = open_report(classes_run)
    page.dblclick("#drop")
    assert get_actions(page) == {0: "drop"}
    for key in ("d", "a", "u", "Space", "ArrowRight"):  # Space presses the focused Drop button
        page.evaluate("scrollTo(0, document.body.scrollHeight)")
        press_keys(page, key)
        assert get_actions(page) == {0: "drop"} and page.inner_text("#position").startswith("2 ")
    press_keys(page, "d", "d")  # the first scrolls to the review
    for _ in range(3):  # one press, and its auto-repeats
        page.keyboard.down("Enter")
    assert get_actions(page) == {0: "drop", 1: "drop", 2: "drop"}


def test_a_class_is_assigned_only_when_chosen_and_is_found_in_any_spelling(
    classes_run, open_report
):
    page = open_report(classes_run)
    press_keys(page, "r", "Enter")
    assert page.is_visible("#editor") and not get_actions(page)
    for text, expected in (
        ("tshirt", ["t-shirt", "new: tshirt"]),
        ("T Shirt", ["t-shirt", "new: T Shirt"]),
        ("cafe", ["café", "new: cafe"]),
        ("jakcet", ["new: jakcet", "jacket"]),
        ("a long", [*classes_run.classes[:9], "new: a long"]),
    ):
        page.fill("#query", text)
        assert page.locator("#options button").all_inner_texts() == expected
    page.click("#forward")
    assert page.input_value("#query") == "a long" and not get_actions(page)
    page.fill("#query", "raincoat")
    press_keys(page, "Enter", "r", *"rain", "Enter")
    assert [*download_corrections(page, classes_run).values()] == ["raincoat"] * 2


def test_a_number_is_shown_and_compared_exactly(counts_run, open_report):
    page = open_report(counts_run)
    assert page.inner_text("#label") == "123456"
    type_label(page, "123462")
    press_keys(page, "Enter")
    assert download_corrections(page, counts_run) == {"wrong.png": "123462"}


def test_an_implausible_count_needs_confirmation_and_is_never_suggested(counts_run, open_report):
    page = open_report(counts_run)
    for text in ("-5", "1e30", "0x10", "1,250", "2.5"):
        type_label(page, text)
        press_keys(page, "Enter", "Enter")
        assert not get_actions(page)
    page.click("#forward")
    page.click("text=Use 2.5 anyway")
    press_keys(page, *"a" * 7)
    confirmed, *accepted = download_corrections(page, counts_run).values()
    assert confirmed == "2.5" and accepted and all(label.isdecimal() for label in accepted)


def test_two_tabs_share_decisions_but_not_their_selection(classes_run, open_report):
    first, second = open_report(classes_run), open_report(classes_run)
    expected = {get_image_name(first): "raincoat"}
    type_label(first, "raincoat")
    press_keys(second, *["ArrowRight"] * 3)
    expected[get_image_name(second)] = ""
    press_keys(second, "d")
    first.wait_for_selector('#strip [data-action="drop"]')
    press_keys(first, "Enter")
    second.wait_for_selector('#strip [data-action="relabel"]')
    assert download_corrections(second, classes_run) == expected
    press_keys(first, "ArrowRight", "ArrowRight", "k")
    second.wait_for_selector('#strip [data-action="keep"]')
    press_keys(second, "u")
    assert get_actions(second) == {0: "relabel", 3: "keep"}


def test_on_a_phone_the_review_fits_and_the_matrix_scrolls_under_its_row_names(
    classes_run, open_report
):
    from playwright.sync_api import expect

    page = open_report(classes_run, PHONE_VIEWPORT)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
    boxes = [page.locator(name).bounding_box() for name in ("#preview", "#drop", "#suggested")]
    assert all(0 <= box["y"] <= PHONE_VIEWPORT["height"] - box["height"] for box in boxes)
    matrix, row_name = page.locator(".scroll.whole"), page.locator(".matrix tbody th").first
    left = row_name.bounding_box()["x"]
    matrix.press("ArrowRight")
    expect(matrix).not_to_have_js_property("scrollLeft", 0)
    assert page.inner_text("#position").startswith("1 ")
    assert row_name.bounding_box()["x"] == pytest.approx(left, abs=1)


def test_each_part_of_the_report_names_the_images_that_it_counts(classes_run, open_report):
    page = open_report(classes_run)
    assert "36 test and 96 out-of-fold images together" in page.inner_text("#verdict ul")
    assert "also count the out-of-fold images" in page.inner_text("#detail")
    assert all("the 36 test images" in page.inner_text(f"#{s} h2") for s in ("detail", "worst"))


def test_metrics_have_one_format_in_the_sentences_and_the_tables(classes_run, open_report):
    page = open_report(classes_run)
    assert page.inner_text("h1").startswith(f"{classes_run.metrics['test']['accuracy']:.3f}")
    text = page.inner_text("#verdict") + page.inner_text("#detail")
    assert "%" not in text.replace("95% interval", "")
