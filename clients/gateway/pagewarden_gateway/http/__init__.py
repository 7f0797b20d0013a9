"""Connections, routes, and one request's way from its first byte to its last."""
