"""Chooses tokens from logits, for a whole step at once, on the logits' device."""
