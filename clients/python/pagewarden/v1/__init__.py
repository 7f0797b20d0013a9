"""Code generated from protos/pagewarden/v1 by `make protos`."""
