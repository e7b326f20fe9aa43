"""Reading and writing model.keras without Keras: a zip of a JSON config and HDF5 weights."""

import io
import json
import re
import shutil
import time
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from finetune._internal.files import report_damage
from finetune._internal.hdf5 import create_hdf5
from finetune._internal.layer_spec import LayerSpec
from finetune.artifacts.network import describe_preprocessing, describe_shrinking
from finetune.data.images.geometry import Geometry
from finetune.heads.linear import LinearHead

_CONFIG, _METADATA, _WEIGHTS = "config.json", "metadata.json", "model.weights.h5"
_FUNCTIONAL = {"module": "keras.src.models.functional", "class_name": "Functional"}
type Json = dict[str, Any]


class SerializedBranch(NamedTuple):
    """The model of a branch or of a decoder, as Keras serialized it."""

    config: Json  # its `get_config()`
    weights_path: Path  # the file of its `save_weights`
    keras_version: str


def serialize_model(model: Any, weights_path: Path) -> SerializedBranch:
    """Write the weights of a functional Keras `model` to `weights_path`."""
    import keras

    model.save_weights(weights_path)
    config = keras.saving.serialize_keras_object(model)["config"]
    return SerializedBranch(config, weights_path, keras.__version__)


def write_archive(
    path: Path,
    geometry: Geometry,
    branches: Sequence[SerializedBranch],
    head: LinearHead | SerializedBranch,
    activation: Sequence[LayerSpec],
) -> None:
    """Write the model of `Network.build_model`. Its directory receives a temporary file."""
    import h5py

    with create_hdf5(weights_path := path.with_name(_WEIGHTS)) as (weights, _):
        for index, model in enumerate([*branches, head]):
            if isinstance(model, LinearHead):
                variables = weights.create_group(f"{_get_group_name('Dense', 0)}/vars")
                variables["0"] = np.asarray(model.kernel, "f4")
                variables["1"] = np.asarray(model.bias, "f4")
                continue
            with h5py.File(model.weights_path, "r", locking=False) as source:
                group = weights.create_group(_get_group_name("Functional", index))
                for name in ("layers", "vars"):
                    source.copy(name, group)
    date = time.strftime("%Y-%m-%d@%H:%M:%S")
    metadata = {"keras_version": branches[0].keras_version, "date_saved": date}
    config = _create_config(
        geometry, [b.config for b in branches], [_describe_head(head), *activation]
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(_CONFIG, json.dumps(config))
        archive.writestr(_METADATA, json.dumps(metadata))
        with (
            weights_path.open("rb") as source,
            archive.open(_WEIGHTS, "w", force_zip64=True) as target,
        ):
            shutil.copyfileobj(source, target, 1 << 20)  # `ZipFile.write` copies 8 kB at a time


def _describe_head(head: LinearHead | SerializedBranch) -> LayerSpec:
    if isinstance(head, SerializedBranch):
        return LayerSpec(config=head.config, args=(), **_FUNCTIONAL)
    config = {"units": len(head.bias), "kernel_initializer": "zeros", "name": "head"}
    return LayerSpec("Dense", config)


def _create_config(geometry: Geometry, branches: Sequence[Json], head: Sequence[LayerSpec]) -> Json:
    images = {"batch_shape": [None, None, None, 3], "dtype": "float32", "name": "images"}
    layers: list[Json] = []

    def add_layer(spec: LayerSpec, x: Any) -> Json:
        nodes = [{"args": [x, *spec.args], "kwargs": {}}] if x else []
        name, kind = spec.config["name"], {"module": spec.module, "class_name": spec.class_name}
        # Without a dtype, a layer would take the policy of the program that loads it.
        config = spec.config | ({"dtype": "float32"} if spec.module == "keras.layers" else {})
        layers.append(kind | {"config": config, "name": name, "inbound_nodes": nodes})
        return _refer_to_output(name, 0)

    def add_layers(specs: Iterable[LayerSpec], x: Any) -> Json:
        for spec in specs:
            x = add_layer(spec, x)
        return x

    pixels = add_layers([LayerSpec("InputLayer", images), *describe_preprocessing(geometry)], None)
    inputs = [
        add_layers(describe_shrinking(b["name"], _get_input_shape(b), geometry), pixels)
        for b in branches
    ]
    pooled = []
    for branch, x in zip(branches, inputs, strict=True):
        add_layer(LayerSpec(config=branch, args=(), **_FUNCTIONAL), x)
        outputs = branch["output_layers"]  # a lone output is not in a list
        output_count = 1 if isinstance(outputs[0], str) else len(outputs)
        pooled += [_refer_to_output(branch["name"], n) for n in range(output_count)]
    concatenation = [LayerSpec("Concatenate", {"name": "features"})] if len(pooled) > 1 else []
    add_layers([*concatenation, *head], pooled if concatenation else pooled[0])
    ends = {"input_layers": ["images", 0, 0], "output_layers": [layers[-1]["name"], 0, 0]}
    return _FUNCTIONAL | {"config": {"name": "classifier", "layers": layers, **ends}}


def _refer_to_output(layer_name: str, index: int) -> Json:
    """Keras resolves a tensor by its history, and recomputes its shape."""
    config = {"shape": [], "dtype": "float32", "keras_history": [layer_name, 0, index]}
    return {"class_name": "__keras_tensor__", "config": config}


def _get_input_shape(branch: Json) -> tuple[int, int]:
    _, height, width, _ = branch["layers"][0]["config"]["batch_shape"]
    return height, width


def _get_group_name(class_name: str, index: int) -> str:
    """Keras stores a layer under its class, and its index among the layers of that class."""
    return f"layers/{class_name.lower()}" + (f"_{index}" if index else "")


def compute_model_digest(config: Json, weights: Any) -> str:
    """Hash what a functional model computes, given its `get_config()` and its HDF5 group."""
    import h5py

    text = json.dumps([config["layers"], config["output_layers"]], sort_keys=True)
    hasher = xxhash.xxh3_128(re.sub(r', "shared_object_id": \d+', "", text).encode())

    def hash_dataset(_: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            hasher.update(item[()].tobytes())

    weights["layers"].visititems(hash_dataset)
    return hasher.hexdigest()


def read_branch_digests(path: Path) -> list[str]:
    """In format 1 the layers were not nested, so the whole model stands for its only branch."""
    with _open_archive(path) as (config, weights):
        groups = _map_layers_to_groups(config)
        digests = [
            compute_model_digest(layer["config"], weights[groups[layer["name"]]])
            for layer in config["layers"]
            if layer["class_name"] == "Functional" and layer["name"] != "head"
        ]
        return digests or [compute_model_digest(config, weights)]


def read_head(path: Path) -> LinearHead:
    """Return the Dense layer named "head"."""
    with _open_archive(path) as (config, weights):
        return LinearHead(*(variable[()] for variable in _get_head_variables(config, weights)))


def replace_head(source: Path, target: Path, head: LinearHead) -> None:
    """Copy the model `source` to `target`, with the weights of `head`."""
    import h5py

    with report_damage(source), zipfile.ZipFile(source) as archive:
        members = {name: io.BytesIO(archive.read(name)) for name in archive.namelist()}
        with h5py.File(members[_WEIGHTS], "r+") as weights:
            kernel, bias = _get_head_variables(json.load(members[_CONFIG])["config"], weights)
            kernel[...], bias[...] = head.kernel, head.bias
    with zipfile.ZipFile(target, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.getbuffer())


def _get_head_variables(config: Json, weights: Any) -> tuple[Any, Any]:
    """Return the HDF5 datasets of the head's kernel and bias."""
    variables = weights[_map_layers_to_groups(config)["head"]]["vars"]
    return variables["0"], variables["1"]


@contextmanager
def _open_archive(path: Path) -> Iterator[tuple[Json, Any]]:
    """Yield the model's config and its HDF5 file."""
    import h5py

    with report_damage(path), zipfile.ZipFile(path) as archive, archive.open(_WEIGHTS) as file:
        try:
            with h5py.File(file, "r") as weights:
                yield json.loads(archive.read(_CONFIG))["config"], weights
        except (OSError, RuntimeError) as error:  # as HDF5 reports damage
            raise ValueError(error) from error


def _map_layers_to_groups(config: Json) -> dict[str, str]:
    counts, groups = Counter[str](), {}
    for layer in config["layers"]:
        groups[layer["name"]] = _get_group_name(kind := layer["class_name"], counts[kind])
        counts[kind] += 1
    return groups
