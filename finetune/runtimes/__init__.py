"""Feature extractors. No other package knows about folding, precision or devices."""

import pkgutil
from typing import TYPE_CHECKING, Any

from finetune._internal.tensorflow_setup import load_tensorflow
from finetune.errors import create_unknown_value_error
from finetune.runtimes.base import FeatureExtractor

if TYPE_CHECKING:
    from finetune.backbones.backbone import Backbone

# Each class is imported on first use, since its runtime may take seconds to load.
RUNTIMES = {
    "tensorflow": "finetune.runtimes.tensorflow:TensorFlowExtractor",
    "onnx": "finetune.runtimes.onnx:OnnxExtractor",
}
DEFAULT_RUNTIME = "tensorflow"
BATCH_SIZE = 16  # a larger batch does not fit in a CPU's caches


def create_extractor(
    runtime: str, backbone: Backbone, dtype: str, **options: Any
) -> FeatureExtractor:
    """Return an extractor of `RUNTIMES[runtime]`. `SubgraphExtractor` documents the arguments."""
    if runtime not in RUNTIMES:
        raise create_unknown_value_error("runtime", runtime, RUNTIMES)
    runtime = "tensorflow" if options.get("track_weights") else runtime
    load_tensorflow()
    return pkgutil.resolve_name(RUNTIMES[runtime])(backbone, dtype, **options)
