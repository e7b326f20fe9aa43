"""The standard TFLITE_METADATA table, which MediaPipe and the LiteRT libraries for phones read.

The library that writes it has no wheels for current Python, and few of its fields are needed.
A table here is a dict from a field's index in metadata_schema.fbs to its value.
"""

from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from finetune.inference.predictor import OOD_OUTPUT

LABELS_FILE = "labels.txt"
_FEATURE, _IMAGE, _RGB, _NORMALIZATION, _AXIS_LABELS = 1, 2, 1, 1, 2


def add_metadata(content: bytes, name: str, has_labels: bool) -> bytes:
    """Return the model with its table. The caller must append LABELS_FILE in a zip archive."""
    model = schema.ModelT.InitFromPackedBuf(content)
    names = {info.tensorIndex: info.name.decode() for info in model.signatureDefs[0].outputs}
    outputs = [_describe_output(names[index], has_labels) for index in model.subgraphs[0].outputs]
    pixels = {
        0: "pixels",
        1: "RGB, resized as finetune.json says. The model normalizes them itself.",
        3: {0: _IMAGE, 1: {0: _RGB}},
        4: [{0: _NORMALIZATION, 1: {0: 0.0, 1: 1.0}}],
        5: {0: 255.0, 1: 0.0},
    }
    builder, table = flatbuffers.Builder(), {0: name, 3: [{2: [pixels], 3: outputs}], 7: "1.0.0"}
    builder.Finish(_serialize_value(builder, table), b"M001")
    buffer, entry = schema.BufferT(), schema.MetadataT()
    buffer.data = list(builder.Output())
    entry.name, entry.buffer = "TFLITE_METADATA", len(model.buffers)
    model.buffers.append(buffer)
    model.metadata = [*(model.metadata or ()), entry]
    builder = flatbuffers.Builder(len(content) + (1 << 16))
    builder.Finish(model.Pack(builder), b"TFL3")
    return builder.Output()


def _describe_output(name: str, has_labels: bool) -> dict[int, Any]:
    labels = (
        {} if name == OOD_OUTPUT or not has_labels else {6: [{0: LABELS_FILE, 2: _AXIS_LABELS}]}
    )
    return {0: name, 3: {0: _FEATURE, 1: {}}} | labels


def _serialize_value(builder: flatbuffers.Builder, value: Any) -> int:
    """Return the value's offset. A float becomes a vector of one, and a table's ints are bytes."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, float):
        return builder.CreateNumpyVector(np.array([value], np.float32))
    if isinstance(value, list):
        items = [_serialize_value(builder, item) for item in value]
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()
    offsets = {n: _serialize_value(builder, v) for n, v in value.items() if not isinstance(v, int)}
    builder.StartObject(max(value, default=-1) + 1)
    for index, field in value.items():
        if index in offsets:
            builder.PrependUOffsetTRelativeSlot(index, offsets[index], 0)
        else:
            builder.PrependUint8Slot(index, field, 0)
    return builder.EndObject()
