"""The gRPC service: validation, text, typed errors and start-up."""

from importlib.metadata import version

SERVER_VERSION = version("pagewarden")
