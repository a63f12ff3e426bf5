"""What the formats that are protobuf messages share: ONNX and TensorFlow."""
