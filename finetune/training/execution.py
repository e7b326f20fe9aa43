"""How the steps of a fine-tuning stage run on a device."""

from dataclasses import dataclass

STEPS_PER_EXECUTION = 8
MIN_STEPS_FOR_XLA = 3000  # an estimate: compiling takes tens of seconds, and saves ms per step


@dataclass(frozen=True)
class Execution:
    """The defaults are those of a CPU, where XLA is slower than oneDNN."""

    is_on_device: bool = False  # prefetch to the device, augment there, and allow TF32
    uses_xla: bool = False
    steps_per_execution: int = 1  # above 1, the host reads and writes nothing between steps


def choose_execution(
    has_gpu: bool,
    step_count: int,
    *,
    is_macos: bool = False,
    has_strategy: bool = False,
    has_custom_functions: bool = False,
    observes_steps: bool = False,
) -> Execution:
    """Return the fastest execution that is safe for a stage of `step_count` steps.

    Args:
        has_strategy: A `tf.distribute` strategy runs the step, which XLA then cannot compile.
        has_custom_functions: The step runs a user's code, which may have no XLA kernels.
        observes_steps: A callback or the profiler needs the begin and the end of every step.
    """
    if not has_gpu:
        return Execution()
    supports_xla = not (is_macos or has_strategy or has_custom_functions)
    uses_xla = supports_xla and step_count >= MIN_STEPS_FOR_XLA
    return Execution(True, uses_xla, 1 if observes_steps else STEPS_PER_EXECUTION)
