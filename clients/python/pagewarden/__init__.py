"""Typed clients for a pagewarden server."""
