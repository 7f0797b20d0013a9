"""OpenAI's HTTP API, as one more client of a pagewarden server."""
