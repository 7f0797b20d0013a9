"""Chooses tokens from logits. What is here is shared; each back end has its own Chooser."""
