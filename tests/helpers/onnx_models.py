"""ONNX models written as text. Importing this skips a test file if onnx is missing."""

import pytest

onnx = pytest.importorskip("onnx")
helper, numpy_helper = onnx.helper, onnx.numpy_helper


def parse(text, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    model.graph.initializer.extend(
        numpy_helper.from_array(x, name) for name, x in initializers.items()
    )
    return model
