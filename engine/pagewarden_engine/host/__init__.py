"""The server process's side of the engine: its loop, and its hold on the worker."""
