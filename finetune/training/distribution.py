"""Choosing a `tf.distribute` strategy."""

from functools import cache
from typing import TYPE_CHECKING

from finetune._internal.tensorflow_setup import get_cluster_config, join_cluster, load_tensorflow
from finetune.errors import FinetuneError

if TYPE_CHECKING:
    import tensorflow as tf


@cache  # two MirroredStrategies in one process would mix up their collective operations
def choose_strategy(device_count: int) -> tf.distribute.Strategy:
    if get_cluster_config():
        return join_cluster()
    load_tensorflow()
    import tensorflow as tf

    if device_count == 1:
        return tf.distribute.get_strategy()
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    if device_count > len(devices):
        raise FinetuneError(f"devices={device_count}, but TensorFlow sees only {len(devices)}.")
    return tf.distribute.MirroredStrategy([device.name for device in devices[:device_count]])
