"""The architecture's import rules, checked on the source code."""

import ast
import re
from graphlib import TopologicalSorter

from tests.helpers import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "finetune").rglob("*.py")
    if path.parent != ROOT / "finetune" or path.stem == "errors"
}
# The packages and modules that may import TensorFlow or Keras at import time.
TENSORFLOW_IMPORTERS = (
    "finetune.backbones",
    "finetune.export",
    "finetune.runtimes",
    "finetune.training",
    "finetune._internal.keras_private",
    "finetune.data.device_augmentation",
    "finetune.inference.saliency",
)


def walk_import_time_nodes(node):
    """Like `ast.walk`, but skip functions and `if TYPE_CHECKING` blocks."""
    for child in ast.iter_child_nodes(node):
        is_typing_only = isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"
        if not is_typing_only and not isinstance(child, ast.FunctionDef):
            yield child
            yield from walk_import_time_nodes(child)


def list_imports(module, walk=ast.walk):
    imports = set()
    for node in walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            imports |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            imports |= {name if name in MODULES else node.module for name in names}
    return imports


def is_within(module, packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def imports_tensorflow(module):
    imports = list_imports(module, walk_import_time_nodes)
    return any(is_within(name, ("tensorflow", "keras")) for name in imports)


def get_layer(module):
    return module.split(".")[1]


def search_outside_layers(pattern, *layers):
    return [
        module
        for module, path in MODULES.items()
        if get_layer(module) not in layers and re.search(pattern, path.read_text())
    ]


def test_imports_follow_the_documented_layer_order_and_have_no_cycles():
    page = (ROOT / "docs/architecture.md").read_text()
    order = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", page, re.M)
    graph = {
        module: {name for name in list_imports(module) if name.startswith("finetune.")}
        for module in MODULES
    }
    upward_imports = [
        (module, imported)
        for module, imports in graph.items()
        for imported in imports
        if order.index(get_layer(imported)) < order.index(get_layer(module))
    ]
    assert not upward_imports
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_only_listed_modules_import_tensorflow_at_import_time():
    importers = [module for module in MODULES if imports_tensorflow(module)]
    assert importers
    assert not [module for module in importers if not is_within(module, TENSORFLOW_IMPORTERS)]


def test_cli_api_and_planning_do_not_import_tensorflow_transitively():
    pending = [module for module in MODULES if get_layer(module) in ("cli", "api", "planning")]
    reachable = set()
    while pending:
        if (module := pending.pop()) in MODULES and module not in reachable:
            reachable.add(module)
            parent_package = module.rpartition(".")[0]
            pending += [parent_package, *list_imports(module, walk_import_time_nodes)]
    assert not [module for module in reachable if imports_tensorflow(module)]


def test_layers_below_planning_read_neither_auto_nor_config():
    upper_layers = ("cli", "api", "planning", "config")
    assert not search_outside_layers('"auto"', *upper_layers)
    # The run directory stores the Config, but reads no setting from it.
    readers = search_outside_layers(r"(?<!uvicorn\.)\bConfig\b", *upper_layers)
    assert readers == ["finetune.artifacts.run_directory"]


def test_only_the_tasks_package_names_specific_tasks():
    task_names = r"\"(multiclass|multilabel|regression|anomaly|detection)\""
    task_names += r"|\b(Multiclass|Multilabel|Regression)\b"
    task_names += r"|tasks\.(anomaly|segmentation|detection)"
    assert not search_outside_layers(task_names, "tasks")
