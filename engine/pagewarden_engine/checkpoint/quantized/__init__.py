"""Quantized safetensors: their settings, and each format's tensors as a Weight."""
