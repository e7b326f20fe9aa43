from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from finetune.artifacts.network import Branch, Network
from finetune.backbones.backbone import build_backbone
from finetune.backbones.hub import locate_checkpoint
from finetune.backbones.pooling import get_feature_width, select_feature_groups
from finetune.data.images.geometry import Geometry
from finetune.export.onnx_model import convert_model, split_model
from finetune.heads.linear import LinearHead
from finetune.heads.ood import OODHead
from finetune.inference.exported import load_onnx
from finetune.runtimes.onnx_writer import write_model
from finetune.tasks.regression.task import Regression
from tests.backbones.test_architectures import UNUSUAL_VARIANTS, VARIANTS, write_variant
from tests.helpers import THOROUGH

CI_VARIANTS = [*UNUSUAL_VARIANTS[:3], "mobilenetv3_small_050", UNUSUAL_VARIANTS[-1]]


@pytest.mark.parametrize("name", VARIANTS if THOROUGH else CI_VARIANTS)
def test_architecture_with_every_pooling_and_both_heads_converts_exactly(name):
    size, random = VARIANTS[name]["size"], np.random.default_rng(0)
    backbone = build_backbone(locate_checkpoint(write_variant(name)), size)
    groups = select_feature_groups(backbone.graph)
    layers = tuple(layer for group in groups for layer in group.feature_layers)
    width = sum(get_feature_width(backbone.graph, layer) for layer in layers)
    head = LinearHead(random.standard_normal((width, 9), "f4"), np.ones(9, "f4"))
    task = Regression(("value",), 0, 1, (None, None), 0)
    network = Network(task, (Branch("one", backbone, layers),), head)
    model = network.build_model(Geometry(size + 7, fit="squash"))
    pixels = random.integers(0, 256, (3, size + 7, size + 7, 3), np.uint8)
    _, trunk, head_graph = split_model(model)
    features = np.asarray(trunk.run(pixels.astype("f4")))
    expected = np.asarray(head_graph.run(features))
    # A threshold between the two highest scores flags exactly one image.
    ood_head = OODHead(*(random.standard_normal(shape, "f4") for shape in (width, 7, (7, 7))))
    scores = ood_head.predict(features)[:, 0]
    threshold = np.sort(scores)[1:].mean()
    ood_head = replace(ood_head, whitening=ood_head.whitening / np.sqrt(threshold))

    with Path("a.onnx").open("wb") as file:
        write_model(convert_model(model, "value", ood_head), file)
    onnx.checker.check_model("a.onnx", full_check=True)
    outputs, ood_flags, _ = load_onnx(Path("a.onnx"))[0].predict_with_flags(pixels)
    assert np.abs(outputs - expected).max() < 1e-4 * np.abs(expected).max()
    assert ood_flags.tolist() == (scores > threshold).tolist()
