"""Makes a message into a request for the engine, or refuses it."""
