"""Real English text that needs no download: Python's language reference."""

from pydoc_data.topics import topics

_LEAST_CODE = ("objects", "exceptions", "naming", "types", "specialnames")


def prose() -> str:
    """Without headings, and with each paragraph on one line."""
    paragraphs = (each for topic in _LEAST_CODE for each in topics[topic].split("\n\n"))
    return "\n\n".join(" ".join(each.split()) for each in paragraphs if each.rstrip().endswith("."))
