"""Makes the engine's tokens into messages, at the pace of each client."""
