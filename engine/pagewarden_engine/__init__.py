"""The inference engine: scheduling in the server process, the model in a worker process."""
