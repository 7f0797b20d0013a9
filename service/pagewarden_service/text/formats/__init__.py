"""How models mark their calls and their reasoning. Nothing here does I/O.

Each format writes a grammar and reads what that grammar allows, so its parser meets no surprise.
"""
