"""The errors that the engine raises."""


class StartupError(Exception):
    """The model cannot be served as configured. The message is one line, for the operator."""
