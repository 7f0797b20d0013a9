"""Traces and metrics. They never hold prompt or output text."""
