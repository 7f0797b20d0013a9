"""Finds a checkpoint and reads its settings. The server process uses this, so no torch here."""
