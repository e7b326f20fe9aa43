"""Estimates a plan's duration with cold caches. The constants were fitted on two-core CPUs."""

import math
from collections.abc import Sequence

from finetune.config.schema import Stage
from finetune.planning.hardware import REFERENCE_SPEED, Hardware
from finetune.planning.plan import BackbonePlan, DataSummary, tolerates_int8
from finetune.tasks import TASKS

_GPU_SPEED = 4000  # billions of multiply-adds per second; a conservative guess
_STARTUP_SECONDS, _TENSORFLOW_SECONDS = 1.5, 2.5  # imports, the report and the exit
_SECONDS_PER_BACKBONE, _SECONDS_PER_PARAMETER = 1.2, 4e-8  # to build, trace and save
_CONVERTED_SETUP_FRACTION = 0.15  # of those, for a backbone that this machine has converted
_INT8_OVER_BFLOAT16 = 1.45  # the speedup on a CPU with bfloat16, which also has VNNI
_INT8_CHECK_COUNT = 16  # the training images that also run in float32
_RECOMPUTED_FRACTION = 0.1  # of the held-out images, which int8 leaves to float32
_SECONDS_PER_FINE_TUNING_STAGE = 4.0
_TAIL_FRACTION = 0.5  # of a backbone's multiply-adds
# In effective billions of multiply-adds for 224 squared pixels: a decoder's step, and a search.
_DENSE_HEAD_COST, _MEMORY_BANK_COST = 0.6, 1.5
_DENSE_TAIL_PASSES = 1.2  # a training step of the last blocks, in forward passes of the backbone


def estimate_seconds(
    backbones: Sequence[BackbonePlan],
    stages: Sequence[Stage],
    view_size: int,
    data: DataSummary,
    train_count: int,
    hardware: Hardware,
    caches_prefix: bool,
) -> tuple[float, float]:
    """Return the seconds for the whole run, and for the work after the last fine-tuning stage.

    A forward pass takes cost * (size / 224)^2 / speed, and a training step takes four forward
    passes of the trainable layers. Overhead grows with the square root of the CPU's slowdown.
    """
    cpu_speed = hardware.get_cpu_speed()
    slowdown = max(1.0, REFERENCE_SPEED / cpu_speed) ** 0.5
    speed = _GPU_SPEED * hardware.gpu_count or cpu_speed

    def estimate_forward_pass(backbone: BackbonePlan, size: int) -> float:
        return (
            (backbone.model.cost or 4)
            * (size / 224) ** 2
            / _get_speedup(backbone, hardware)
            / speed
        )

    is_frozen = all(stage.solve for stage in stages)
    needs_tensorflow = not is_frozen or any(b.runtime == "tensorflow" for b in backbones)
    setup = _STARTUP_SECONDS + _TENSORFLOW_SECONDS * needs_tensorflow
    for backbone in backbones:
        parameter_count = backbone.checkpoint.parameters if backbone.checkpoint else 25e6
        seconds = _SECONDS_PER_BACKBONE + _SECONDS_PER_PARAMETER * parameter_count
        setup += seconds * (1 if needs_tensorflow else _CONVERTED_SETUP_FRACTION)
    probe_count = data.train_count + data.val_count
    decoding, probe_fit = data.image_count * (0.8e-3 + 6e-9 * data.file_bytes), probe_count * 0.7e-3
    forward = [estimate_forward_pass(backbone, backbone.size) for backbone in backbones]
    total = (setup + decoding + probe_fit) * slowdown + sum(forward) * data.image_count
    final = setup * slowdown / 2 + sum(forward) * (data.image_count - train_count)
    for backbone, seconds in zip(backbones, forward, strict=True):
        if backbone.precision == "int8":
            float32 = seconds * _get_speedup(backbone, hardware)
            extra = (
                _RECOMPUTED_FRACTION * float32
                if tolerates_int8(TASKS[data.task])
                else float32 - seconds
            )
            extra *= data.image_count - train_count
            extra += _INT8_CHECK_COUNT * float32
            total, final = total + extra, final + extra
    has_prefix = caches_prefix and all(stage.solve or stage.freeze != "0" for stage in stages)
    repeated_pass = forward[0] * (_TAIL_FRACTION if has_prefix else 1)
    for index, stage in enumerate(stages):
        if not stage.solve:
            trainable = 1 if stage.freeze == "0" else _TAIL_FRACTION
            passes = (stage.views or stage.epochs) * (1 - trainable) + 4 * stage.epochs * trainable
            total += _SECONDS_PER_FINE_TUNING_STAGE * slowdown
            total += train_count * estimate_forward_pass(backbones[0], view_size) * passes
            total += (probe_count - train_count) * stage.epochs * repeated_pass
        elif index:
            refit = probe_count * repeated_pass + probe_fit * slowdown
            total, final = total + refit, final + refit
    return total, final


def estimate_dense_seconds(
    backbones: Sequence[BackbonePlan],
    stages: Sequence[Stage],
    data: DataSummary,
    train_count: int,
    hardware: Hardware,
) -> tuple[float, float]:
    """Return the same for a dense task, whose held-out images run in float32."""
    cpu_speed = hardware.get_cpu_speed()
    slowdown = max(1.0, REFERENCE_SPEED / cpu_speed) ** 0.5
    speed = _GPU_SPEED * bool(hardware.gpu_count) or cpu_speed
    areas = [math.prod(b.pyramid.shape) / 224**2 for b in backbones if b.pyramid]
    forward = [(b.model.cost or 4) * area / speed for b, area in zip(backbones, areas, strict=True)]
    training = sum(x / _get_speedup(b, hardware) for b, x in zip(backbones, forward, strict=True))
    head = _DENSE_HEAD_COST * max(areas) / speed
    final = (data.image_count - train_count) * (sum(forward) + head) + _STARTUP_SECONDS * slowdown
    decoding = data.image_count * (3e-3 + 6e-9 * data.file_bytes)
    total = final + (_STARTUP_SECONDS + decoding) * slowdown
    total += train_count * training * max(1, stages[0].views)
    if stages[0].solve:
        return total + train_count * _MEMORY_BANK_COST * areas[0] / speed, final
    total += _TENSORFLOW_SECONDS * slowdown
    for index, stage in enumerate(stages):
        step = head + index * _DENSE_TAIL_PASSES * forward[0]
        total += _SECONDS_PER_FINE_TUNING_STAGE * slowdown + train_count * stage.epochs * step
    return total, final


def _get_speedup(backbone: BackbonePlan, hardware: Hardware) -> float:
    """Return the speed in the backbone's precision, relative to float32."""
    half_precision = backbone.model.gain_in_16_bits or 1
    if backbone.precision != "int8":
        return 1 if backbone.precision == "float32" else half_precision
    if hardware.has_bfloat16:
        return half_precision * _INT8_OVER_BFLOAT16
    return backbone.int8_speedup or 1
