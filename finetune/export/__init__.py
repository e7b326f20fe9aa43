"""Export to ONNX, LiteRT and SavedModel, with quantization and verification."""
