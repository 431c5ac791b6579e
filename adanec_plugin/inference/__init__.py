"""Inference with trained models on tensors, arrays and files, and ONNX export. Imports no training code."""
