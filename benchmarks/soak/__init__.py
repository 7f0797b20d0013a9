"""A long overload, with cancels and worker kills."""
