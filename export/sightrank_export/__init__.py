"""Trained modules to published ONNX bundles, checked against torch."""
