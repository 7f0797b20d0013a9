"""Measures pagewarden beside llama-server. Run it with `python -m benchmarks`."""
