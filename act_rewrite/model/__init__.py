"""Read, index and write ONNX files, leaving their weights on disk."""
