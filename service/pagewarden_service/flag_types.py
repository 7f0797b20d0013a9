"""The kinds of value that the flags of `serve` take."""

import math
import re
from typing import Any, NamedTuple

import click

from pagewarden_service import limits

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1000))
}
_ADAPTER_NAME = rf"[A-Za-z0-9_.:/-]{{1,{limits.MAX_ADAPTER_BYTES}}}"


class Address(NamedTuple):
    host: str  # an IPv6 address keeps its brackets
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def size(text: str) -> int:
    """Bytes, from "512MiB" or "2GB"."""
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d+)?)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in _UNITS:
        raise ValueError(f"{text!r} is not a size such as 512MiB or 2GB.")
    return int(float(match[1]) * _UNITS[match[2]])


def address(text: str) -> Address:
    match = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):(\d{1,5})", text.strip(), re.ASCII)
    if not match or int(match[2]) > 65535:
        raise ValueError(f"{text!r} is not a host and port such as 127.0.0.1:50051 or [::]:50051.")
    return Address(match[1], int(match[2]))


def device_name(text: str) -> str:
    name = text.strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", name, re.ASCII):
        raise ValueError(f"{text!r} is not auto, cpu, cuda or a GPU such as cuda:1.")
    return name


class NamedSource(NamedTuple):
    name: str
    source: str  # a folder or a hub name


class AdapterType(click.ParamType):  # type: ignore[type-arg]  # not generic in click 8.2
    name = "name=source"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> NamedSource:
        name, _, source = value.partition("=")
        if not source:
            self.fail(f"{value!r} is not NAME=FOLDER_OR_HUB_NAME.", param, ctx)
        if not re.fullmatch(_ADAPTER_NAME, name):
            rule = f'1 to {limits.MAX_ADAPTER_BYTES} letters, digits or any of "_-.:/"'
            self.fail(f"the name {name!r} is not {rule}.", param, ctx)
        return NamedSource(name, source)

    def split_envvar_value(self, rv: str) -> list[str]:
        """Only before a name, so that a folder's may have spaces and commas in it."""
        return re.split(rf"[\s,]+(?={_ADAPTER_NAME}=)", rv.strip())


class Number(click.FloatRange):
    name = "number"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        number: float = super().convert(value, param, ctx)
        if math.isnan(number):  # which passes every range check
            self.fail("nan is not a number.", param, ctx)
        return number


class Seconds(Number):
    name = "seconds"


class CountOrAuto(click.IntRange):
    """A positive number, or "auto", which gives None."""

    name = "count"

    def __init__(self, highest: int) -> None:
        super().__init__(1, highest)

    def convert(  # type: ignore[override]
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> int | None:
        return None if value == "auto" else super().convert(value, param, ctx)
