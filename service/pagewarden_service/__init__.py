"""The gRPC service: validation, text, typed errors and start-up."""
