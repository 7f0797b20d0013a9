"""Reads GGUF files. Only blocks.py and tensors.py need numpy."""
