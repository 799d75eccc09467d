"""Differential tests of what an inexact engine is given, against plain ONNX Runtime."""
