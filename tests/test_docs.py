"""The documentation's examples run, its links resolve, and its references are complete.

By default the pages share one working directory and one cache, a command that several pages
show runs once, backbones run at a small input size, fine-tuning lasts one epoch, and the demo
has fewer digits. With FINETUNE_THOROUGH=1, each page runs as written in its own directory.
"""

import inspect
import re
import shlex
import shutil
from annotationlib import Format
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
from sklearn.datasets import load_digits

import finetune
from finetune.backbones.download import HubAccessError
from finetune.config.compose import compose_config
from finetune.config.schema import Config, list_settings
from finetune.planning.resolve import resolve_plan
from tests.dense.scenes import create_dataset
from tests.helpers import ROOT, THOROUGH, create_class_directories, create_image, run_cli

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SMALL_INPUT_SIZE = 32
SMALL_DEMO_COUNT = 100
LOW_MEMORY_BYTES = 2e9  # model=auto then selects MobileNet alone
INTERNAL_RUN_METHODS = {"get_predictor", "select_predictor"}  # for the command line only

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@dataclass
class Workspace:
    """A directory with the files that the examples read, and the commands that ran in it."""

    directory: Path
    completed_commands: set[tuple[str, ...]] = field(default_factory=set)

    def run_command(self, line):
        """Run a command once. If it ends in "# needs ...", only validate its settings."""
        args = tuple(shlex.split(line, comments=True)[3:])
        if "# needs" in line:
            compose_config([arg for arg in args if "=" in arg], sweep="-m" in args)
        elif args not in self.completed_commands:
            run_cli(*args)
            self.completed_commands.add(args)

    def run_block(self, language, code):
        if language == "yaml":
            (self.directory / "my_conf/recipe/gradual.yaml").write_text(code)
        elif language == "python":
            exec(code, {})
        elif language == "sh":
            for line in re.findall("^python -m finetune.*", code, re.M):
                self.run_command(line)


def create_workspace(directory):
    create_class_directories(directory / "photos/train", 8)
    create_class_directories(directory / "photos/test", 2, seed=1)
    shutil.make_archive(directory / "photos", "zip", directory / "photos")
    paths = sorted(path.relative_to(directory) for path in directory.glob("photos/train/*/*"))
    tables = {"labels.csv": ["path,label"], "tags.csv": ["path,tags"], "grades.csv": ["path,grade"]}
    for index, path in enumerate(paths):
        label = path.parent.name
        tables["labels.csv"].append(f"{path},{label}")
        tables["tags.csv"].append(f"{path},{label};{('odd', 'even')[index % 2]}")
        tables["grades.csv"].append(f"{path},{len(label)}.{index % 3}")
    tables["corrections.csv"] = ["path,label", "train/red/red0_0.png,"]
    for name, rows in tables.items():
        (directory / name).write_text("\n".join(rows) + "\n")
    for name, task in {
        "parts": "anomaly",
        "scenes": "segmentation",
        "objects": "detection",
    }.items():
        create_dataset(directory / name, task, 12, 4)
    create_image(0).save(directory / "photo.jpg")
    (directory / "my_conf/recipe").mkdir(parents=True)
    return Workspace(directory)


def resolve_small_plan(config, summary, hardware, backbone, *args):
    """Plan one epoch per stage, at a small input size unless the backbone's size is fixed."""
    if not (backbone and backbone.size):
        size = max(SMALL_INPUT_SIZE, backbone.model.min_size if backbone else 0)
        config = replace(config, model=replace(config.model, size=size))
    hardware = replace(hardware, memory=LOW_MEMORY_BYTES)
    plan = resolve_plan(config, summary, hardware, backbone, *args)
    stages = (replace(stage, epochs=1, views=min(stage.views, 2)) for stage in plan.stages)
    return replace(plan, stages=tuple(stages))


def load_fewer_digits():
    digits = load_digits()
    for key in ("data", "images", "target"):
        digits[key] = digits[key][:SMALL_DEMO_COUNT]
    return digits


@pytest.fixture(scope="module")
def shared_workspace(tmp_path_factory):
    return create_workspace(tmp_path_factory.mktemp("docs"))


@pytest.fixture
def workspace(shared_workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("FINETUNE_CACHE", str(shared_workspace.directory / "cache"))
    if not THOROUGH:
        monkeypatch.setattr("finetune.api.job.resolve_plan", resolve_small_plan)
        monkeypatch.setattr("sklearn.datasets.load_digits", load_fewer_digits)
    workspace = create_workspace(tmp_path) if THOROUGH else shared_workspace
    monkeypatch.chdir(workspace.directory)
    return workspace


def find_code_spans(text):
    return set(re.findall(r"`([\w.]+)`", text))


def read_api_sections():
    """Return the text of each section of the API reference, by its heading."""
    text = (ROOT / "docs/python-api.md").read_text()
    return dict(re.findall(r"^#+ `?([^`\n]+)`?\n(.*?)(?=^#|\Z)", text, re.M | re.S))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@for_each_page
def test_examples_run(page, workspace):
    try:
        for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S):
            workspace.run_block(language, code)
    except HubAccessError as error:
        pytest.skip(str(error))


@for_each_page
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_configuration_reference_names_every_setting():
    keys = {".".join(key.split(".")[:2]) for key, _, _ in list_settings(Config())}
    assert keys <= find_code_spans((ROOT / "docs/configuration.md").read_text())


def test_api_reference_names_every_function_method_and_parameter():
    members = {f"finetune.{name}": getattr(finetune, name) for name in finetune.__all__}
    members |= {
        f"Run.{name}": method
        for name, method in vars(finetune.Run).items()
        if not name.startswith("_") and name not in INTERNAL_RUN_METHODS
    }
    sections = read_api_sections()
    assert members.keys() <= sections.keys()
    for name, member in members.items():
        if inspect.isfunction(member):
            signature = inspect.signature(member, annotation_format=Format.STRING)
            assert signature.parameters.keys() - {"self"} <= find_code_spans(sections[name]), name


def test_api_reference_names_every_prediction_field():
    documented = find_code_spans(read_api_sections()["Predictions"])
    prediction_fields = [
        set(record._fields)
        for record in tuple.__subclasses__()
        if record.__module__.startswith("finetune.tasks.")
        and "unfamiliar" in getattr(record, "_fields", ())
    ]
    assert prediction_fields
    assert set().union(*prediction_fields) <= documented
