"""The worker process, and the handle that the server process holds on it."""
