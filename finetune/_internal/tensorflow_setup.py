"""Loads TensorFlow without its startup logs, and without changing a caller's global state."""

import gc
import json
import os
import platform
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import cache
from importlib import import_module
from typing import Any

from finetune.errors import FinetuneError

# Keras imports these for features that we never use. They take a third of its import time.
_UNUSED_MODULES = ("IPython", "matplotlib", "pandas", "scipy.io", "scipy.signal", "sklearn")
_owns_process = False
# On AVX2, oneDNN convolves a float32 batch of one with its reference kernel, 1,000 times slower.
MIN_BATCH_SIZE = 2


def claim_process() -> None:
    """Allow process-wide optimizations. The command line calls this; the Python API does not."""
    global _owns_process
    _owns_process = True
    # During an import, decoding and extraction threads would otherwise wait 5 ms for the GIL.
    sys.setswitchinterval(2e-4)
    # After each matrix product, OpenBLAS's threads would spin on the backbones' cores for 2^28
    # cycles. It reads this exponent when NumPy is imported.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")


@contextmanager
def load_tensorflow_in_background() -> Iterator[None]:
    """Import TensorFlow on another thread while the body runs, without its startup logs."""
    # TensorFlow reads this when it first uses a GPU, so it has to outlive the import. Without it,
    # one job takes all of the GPU's memory.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if "tensorflow" in sys.modules:
        yield
        return
    if _owns_process:
        os.environ["KERAS_BACKEND"] = "tensorflow"
    _check_backend(os.environ.get("KERAS_BACKEND", "tensorflow"))
    with (
        set_default_environment(_get_startup_environment()),
        silence_native_stderr(),
        ThreadPoolExecutor(1) as pool,
    ):
        future = pool.submit(_import_tensorflow)
        yield
        future.result()


def _get_startup_environment() -> dict[str, str]:
    """Return the environment variables that TensorFlow reads once, at startup."""
    variables = {"TF_CPP_MIN_LOG_LEVEL": "3"}
    # TensorFlow leaves oneDNN off on AVX2. It stays off in a caller's process, where it would slow
    # down the caller's models on single images (see MIN_BATCH_SIZE).
    if _owns_process and platform.machine().lower() in ("x86_64", "amd64"):
        variables["TF_ENABLE_ONEDNN_OPTS"] = "1"
    return variables


@contextmanager
def set_default_environment(variables: dict[str, str]) -> Iterator[None]:
    """Set the `variables` that are unset. In a caller's process, unset them again on exit."""
    added = variables.keys() - os.environ.keys()
    os.environ.update({name: variables[name] for name in added})
    try:
        yield
    finally:
        for name in () if _owns_process else added:
            del os.environ[name]


def _check_backend(name: str) -> None:
    if name != "tensorflow":
        raise FinetuneError(
            f"Keras is set to the {name} backend in this program, and finetune needs TensorFlow's."
            "\nSet KERAS_BACKEND=tensorflow, or use the command line."
        )


def load_tensorflow() -> None:
    with load_tensorflow_in_background():
        pass


def _import_tensorflow() -> None:
    import_module("finetune._internal.opencv")  # Keras would import it without that wrapper.
    hidden = [name for name in _UNUSED_MODULES if _owns_process and name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    was_gc_enabled = gc.isenabled()
    gc.disable()  # The import allocates many objects and leaves no garbage.
    try:
        tf = import_module("tensorflow")
    finally:
        for name in hidden:
            del sys.modules[name]
        if _owns_process:
            gc.freeze()
        if was_gc_enabled:
            gc.enable()
    if _owns_process:
        tf.get_logger().setLevel("ERROR")
    tf.config.list_physical_devices()
    # The log handlers that the import created hold the temporary stderr, which will be closed.
    absl = import_module("absl.logging").get_absl_handler().python_handler
    for handler in (*tf.get_logger().handlers, absl):
        handler.setStream(sys.__stderr__)


@contextmanager
def silence_native_stderr() -> Iterator[None]:
    """Redirect file descriptor 2 to the null device, while `sys.stderr` still reaches the user."""
    with ExitStack() as stack:
        original = stack.enter_context(os.fdopen(os.dup(2), "w", 1, errors="backslashreplace"))
        if sys.stderr is sys.__stderr__:
            stack.enter_context(redirect_stderr(original))
        with open(os.devnull, "w") as null_device:  # noqa: PTH123
            os.dup2(null_device.fileno(), 2)
        stack.callback(os.dup2, original.fileno(), 2)
        yield


@contextmanager
def use_float32_policy() -> Iterator[None]:
    """Build layers in float32 and restore the caller's dtype policy on exit."""
    load_tensorflow()
    import keras

    _check_backend(keras.backend.backend())
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Disable TensorFloat-32, which rounds float32 matmul inputs to a 10-bit mantissa on GPUs."""
    import tensorflow as tf

    previous = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(previous)


def get_cluster_config() -> dict:
    """Return the parsed TF_CONFIG variable, or {} if it defines no cluster."""
    try:
        tf_config = json.loads(os.environ.get("TF_CONFIG") or "{}")
    except ValueError as error:
        raise FinetuneError(f"the variable TF_CONFIG is not JSON: {error}.") from error
    return tf_config if tf_config.get("cluster") else {}


@cache
def join_cluster() -> Any:
    """Return the multi-worker strategy, which a process creates once, before it runs any op."""
    load_tensorflow()
    import tensorflow as tf

    with silence_native_stderr():
        return tf.distribute.MultiWorkerMirroredStrategy()


def is_chief() -> bool:
    """Return whether this process writes the run directory."""
    if not (tf_config := get_cluster_config()):
        return True
    chief_type = "chief" if "chief" in tf_config["cluster"] else "worker"
    return (tf_config["task"]["type"], tf_config["task"]["index"]) == (chief_type, 0)
