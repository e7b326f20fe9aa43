"""Selects the runtime and the precision of a backbone."""

from dataclasses import replace

from finetune.config.schema import Config
from finetune.planning.hardware import Hardware
from finetune.planning.plan import BackbonePlan
from finetune.runtimes.base import MAX_ONNX_PARAMETERS, ONNX_PRECISIONS


def select_runtime(
    backbone: BackbonePlan, config: Config, hardware: Hardware, is_cpu: bool, is_frozen: bool
) -> BackbonePlan:
    """Return `backbone` with the fastest runtime and precision that the settings allow.

    On a CPU, int8 in ONNX Runtime beats bfloat16 in TensorFlow, which beats float32 in either.
    Of a backbone that is fine-tuned, the runtime computes the probes and the frozen prefix.
    """
    precision = hardware.resolve_precision(config.precision, bool(backbone.model.gain_in_16_bits))
    checkpoint = backbone.checkpoint
    is_faster = (
        checkpoint
        and checkpoint.parameters < MAX_ONNX_PARAMETERS
        and (is_frozen or checkpoint.family == "convnext")  # the others gain only at startup
    )
    if is_cpu and is_faster and not config.profile.enabled:  # the profiler traces TensorFlow
        if is_frozen and config.precision == "auto" and backbone.int8_speedup:
            precision = "int8"
        if precision in ONNX_PRECISIONS:
            return replace(backbone, precision=precision, runtime="onnx")
    return replace(backbone, precision=precision, runtime="tensorflow")
