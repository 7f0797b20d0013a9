"""What a program or a script may rely on, as a set of one-line facts.

A release records its facts, and each of them must stay true. buf and apidiff see to the proto and
the Go module.
"""

import json
import re
import subprocess
import sys
import tomllib
import urllib.request
from importlib.util import find_spec

import click
from prometheus_client.parser import text_string_to_metric_families

from pagewarden.cli import _pagewarden
from pagewarden_service.errors import REASONS, ApiError
from tests.compatibility.python_names import python_facts
from tests.support.collector import Collector
from tests.support.server import REPOSITORY, ServerProcess


def breaks(released, today):
    """Facts that no longer hold, and new demands by things that were released."""
    lost = [f"lost: {fact}" for fact in released - today if " requires " not in fact]
    new = [f"new: {fact}" for fact in today - released if fact.split(" requires ")[0] in released]
    return sorted(lost + new)


def source_facts():
    """All that can be read without a server."""
    return {
        *python_facts(),
        *_command_facts("pagewarden", _pagewarden),
        *(f"reason {reason} has code {ApiError(reason, '').code.name}" for reason in REASONS),
        *_package_facts(),
        *_make_facts(),
    }


def metric_facts(model):
    """The names and labels that a server exports, once it has served a request."""
    with Collector() as collector:
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoint}
        with ServerProcess(model, env=variables, metrics_listen="127.0.0.1:0") as server:
            server.ready().client.complete("Hello", max_tokens=4, ignore_eos=True)
            server.wait_for("request")
            url = f"http://{server.wait_for('listening')['metrics_address']}/metrics"
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
                families = list(text_string_to_metric_families(page.read().decode()))
            server.terminate()  # which exports over OTLP
            server.process.wait()
    facts = {f"otlp {name}" for name in collector.metric_names()}
    for sample in (sample for family in families for sample in family.samples):
        if sample.name.startswith(("pagewarden_", "gen_ai_")):
            series = f"prometheus {sample.name}"
            for label, value in sample.labels.items():
                if value and label in ("state", "type", "reason", "cause"):
                    facts.add(f"{series} has label {label}={value}")
                elif not label.startswith("otel_scope_"):  # those are the exporter's own
                    facts.add(f"{series} has label {label}")
            facts.add(series)
    return facts


def _command_facts(path, command):
    yield f"command {path}"
    context = click.Context(command)
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for position, argument in enumerate(arguments, start=1):
        yield f"command {path} takes argument {position}"
        if argument.required:
            yield f"command {path} requires argument {position}"
    for option in (each for each in command.params if isinstance(each, click.Option)):
        if option.required:
            yield f"command {path} requires {option.opts[0]}"
        for spelling in option.opts + option.secondary_opts:
            yield from (f"flag {path} {spelling} {fact}" for fact in _option_facts(option))
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from _command_facts(f"{path} {name}", command.get_command(context, name))


def _option_facts(option):
    yield "is a switch" if option.is_flag else "takes a value"
    if option.multiple:
        yield "can be repeated"
    if option.envvar:
        yield f"reads {option.envvar}"
    if not option.is_flag and isinstance(option.default, str | int | float | list):
        yield f"defaults to {option.default}"
    if isinstance(option.type, click.Choice):
        yield from (f"accepts {choice}" for choice in option.type.choices)


def _package_facts():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    yield from (f"extra {name}" for name in project["optional-dependencies"])
    yield from (f"script {name}" for name in project["scripts"])


def _make_facts():
    named = re.findall(r"^([a-z][a-z-]*):", (REPOSITORY / "Makefile").read_text(), re.MULTILINE)
    yield from (f"make {target}" for target in named)
    # `bench-%` matches any name, so a target counts only if the module that it would run exists.
    for path in REPOSITORY.glob("benchmarks/**/*.py"):
        is_package = path.name == "__main__.py"
        if is_package or '"__main__"' in path.read_text():
            target = f"bench-{path.parent.name if is_package else path.stem}"
            command = ["make", "--dry-run", "--old-file=install", "--old-file=has-torch", target]
            recipe = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True).stdout
            if any(map(find_spec, re.findall(r" -m (benchmarks\.\S+)", recipe))):
                yield f"make {target}"


if __name__ == "__main__":
    json.dump(sorted(source_facts()), sys.stdout)
