"""Exporting a detector to ONNX, OpenVINO or TensorRT, and running the exported files."""
