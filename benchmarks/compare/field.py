"""Starts every server that takes part."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from benchmarks.compare import llama_peer, openvino_peer
from benchmarks.harness.command import progress
from benchmarks.harness.pagewarden_peer import PagewardenPeer, start_pagewarden
from benchmarks.harness.peer import Peer
from benchmarks.harness.workloads import Workload


@dataclass(frozen=True, slots=True)
class Contender:
    """One way of running pagewarden."""

    name: str
    flags: Sequence[str]
    python: str = sys.executable

    @classmethod
    def parse(cls, text: str) -> Self:
        """NAME=[PYTHON] [FLAGS]"""
        name, _, command = text.partition("=")
        words = shlex.split(command)
        if not name or name.startswith("-") or not words:
            raise ValueError(f"{text!r} is not NAME=[PYTHON] [FLAGS]")
        return cls(name, words) if words[0].startswith("-") else cls(name, words[1:], words[0])


@dataclass(slots=True)
class Field:
    """The servers run until `stack` is closed."""

    stack: AsyncExitStack
    threads: int
    workloads: Sequence[Workload]
    servers: list[Peer] = field(default_factory=list)
    peers: dict[str, list[str]] = field(default_factory=dict)  # each one's configurations
    notes: list[str] = field(default_factory=list)

    async def add_pagewarden(self, model: str, contender: Contender) -> PagewardenPeer:
        name, flags, python = contender.name, contender.flags, contender.python
        progress(f"Starting {name}")
        starting = start_pagewarden(model, self.threads, *flags, name=name, python=python)
        server = await self.stack.enter_async_context(starting)
        self.servers.append(server)
        command = [*([] if python == sys.executable else [python]), *flags]
        attention = (await server.client.model_info()).attention
        self.notes.append(f"{name}: {shlex.join(command) or 'no flags'}; back end: {attention}")
        return server

    async def add_llama(self, executable: Path, gguf: Path, configurations: Sequence[str]) -> None:
        progress(f"Starting {llama_peer.NAME}")
        features = await llama_peer.cpu_features(executable, gguf)
        self.notes.append(f"{llama_peer.NAME} runs {gguf.name}, and uses {' '.join(features)}")
        for each in configurations:
            starting = llama_peer.start_llama(executable, gguf, self.threads, self.workloads, each)
            self._add_peer(await self.stack.enter_async_context(starting), llama_peer.NAME)

    async def add_openvino(self, python: Path, gguf: Path, configurations: Sequence[str]) -> None:
        progress(f"Starting {openvino_peer.NAME}")
        for each in configurations:
            starting = openvino_peer.start_openvino(
                python, gguf, self.threads, self.workloads, each
            )
            try:
                self._add_peer(await self.stack.enter_async_context(starting), openvino_peer.NAME)
            except openvino_peer.CannotLoadError as error:
                self.notes.append(str(error))
                return
        self.notes.append(f"{openvino_peer.NAME} runs {gguf.name}; its number is a step's tokens")

    def _add_peer(self, server: Peer, peer: str) -> None:
        self.servers.append(server)
        self.peers.setdefault(peer, []).append(server.program.name)
