"""Saves a benchmark's figures as JSON."""

import json
from collections.abc import Mapping
from pathlib import Path

import click


def check_folder(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    """Refuses a path now, rather than after minutes of measuring."""
    if path and not path.parent.is_dir():
        raise click.BadParameter(f"the folder {path.parent} does not exist.")
    return path


json_option = click.option(
    "--json",
    "json_path",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=check_folder,
    help="Write every run's figure here too.",
)


def save(path: Path | None, figures: Mapping[str, object]) -> None:
    if path:
        path.write_text(json.dumps(figures, indent=2) + "\n")
