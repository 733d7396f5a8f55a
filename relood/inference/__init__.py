"""Load a fitted detector or its ONNX export, and score images."""
