"""Reads one of the operator's small text files."""

from pathlib import Path

from pagewarden_engine.errors import StartupError

_MAX_FILE_BYTES = 2**20


def read_file(flag: str, path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise StartupError(f"{flag} {path}: {error.strerror}.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise StartupError(f"{flag} {path} is larger than 1 MiB.")
    # Windows PowerShell's ">" writes UTF-16.
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return data.decode(encoding, "replace")
