"""The error that ends a benchmark."""


class BenchmarkError(Exception):
    """No trustworthy figure can be taken. The message says why."""
