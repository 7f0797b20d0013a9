"""The worker process's side of the engine."""
