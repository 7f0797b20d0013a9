"""The `pagewarden` command."""

import io
import sys
from importlib.metadata import entry_points
from typing import NoReturn

import click

from pagewarden.cli._batch import batch
from pagewarden.cli._chat import chat
from pagewarden.cli._generate import generate
from pagewarden.cli._key import key
from pagewarden.cli._output import report_error
from pagewarden.cli._requests import requests
from pagewarden.cli._score import score
from pagewarden.cli._top import top
from pagewarden.cli._unary import cancel, health, info, quote, stats
from pagewarden.errors import PagewardenError

_PLUGINS = "pagewarden.commands"
_INTERRUPTED = 130  # what a shell reports for SIGINT


class _Commands(click.Group):
    """Loads other packages' commands, such as `serve`, only when they are asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *entry_points(group=_PLUGINS).names})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self.commands:
            return self.commands[cmd_name]
        plugins = entry_points(group=_PLUGINS, name=cmd_name)
        return next((plugin.load() for plugin in plugins), None)


@click.group(
    cls=_Commands,
    commands=[generate, chat, batch, score, quote, info, stats, top, requests, cancel, health, key],
)
@click.help_option("-h", "--help")
@click.version_option(package_name="pagewarden")
def _pagewarden() -> None:
    """Serve a language model over gRPC, or talk to a server that does."""


def main() -> NoReturn:
    """Runs the command in sys.argv, and turns whatever stops it into one line and a status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model can write any character
    as_json = "--json" in sys.argv[1:]  # a usage error comes before the flag is parsed
    try:
        # Even in this mode, click itself exits quietly on a closed pipe.
        status = _pagewarden.main(prog_name="pagewarden", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = error.exit_code
    except click.ClickException as error:
        report_error(error, as_json=as_json)
        status = error.exit_code
    except PagewardenError as error:
        report_error(error, as_json=as_json)
        status = 1
    except click.Abort:
        status = _INTERRUPTED
    sys.exit(status)
