"""What tracing costs on the batch workload, with every span and metric exported over OTLP.

Two servers, with and without an endpoint, take turns on the same prompts. A machine's drift can be
larger than the effect, so the cost is also measured directly: the CPU time that tracing adds to the
server process, as a share of what the cores offer during a run. The worker does no tracing.
"""

import asyncio
import random
from contextlib import AsyncExitStack
from statistics import mean, median

import click
import grpc
import psutil

from benchmarks.compare.throughput import run_once
from benchmarks.harness.command import model_option, progress, run, threads_option
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.pagewarden_peer import PagewardenPeer, start_pagewarden
from benchmarks.harness.processes import LOOPBACK
from benchmarks.harness.table import spread, table
from benchmarks.harness.workloads import WARM_UP, WORKLOADS

WORKLOAD = WORKLOADS["batch"]
_EXPORT_DELAY = 0.2  # seconds; short, so that a run's export is counted with that run


class Receiver(grpc.GenericRpcHandler):
    """Accepts any export. An empty message is OTLP's reply for success."""

    trace_exports = 0

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[bytes, bytes]":
        self.trace_exports += "TraceService" in details.method

        async def accept(request: bytes, context: object) -> bytes:
            return b""

        return grpc.unary_unary_rpc_method_handler(accept)


@click.command(help=__doc__, context_settings={"show_default": True})
@model_option
@threads_option
@click.option("--runs", type=click.IntRange(3, 100), default=10, help="For each server.")
def main(model: str, threads: int, runs: int) -> None:
    click.echo(run(_compare(model, threads, runs)))


async def _compare(model: str, threads: int, runs: int) -> str:
    receiver, rng = Receiver(), random.Random(0)
    collector = grpc.aio.server(handlers=[receiver])
    port = collector.add_insecure_port(f"{LOOPBACK}:0")
    traced = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{LOOPBACK}:{port}",
        "OTEL_BSP_SCHEDULE_DELAY": str(round(_EXPORT_DELAY * 1000)),
    }
    await collector.start()
    rates: list[list[float]] = [[], []]
    cpu: list[list[float]] = [[], []]
    async with AsyncExitStack() as servers:
        servers.push_async_callback(collector.stop, 1)
        peers = [
            await servers.enter_async_context(start_pagewarden(model, threads, env=env))
            for env in ({"OTEL_TRACES_EXPORTER": "none", "OTEL_METRICS_EXPORTER": "none"}, traced)
        ]
        vocab_size = (await peers[0].client.model_info()).vocab_size
        for peer in peers:
            await run_once(peer, WARM_UP, WARM_UP.draw_prompts(rng, vocab_size))
        for turn in range(runs):
            prompts = WORKLOAD.draw_prompts(rng, vocab_size)
            for index in (turn % 2, 1 - turn % 2):
                before = _server_cpu(peers[index])
                rates[index].append(await run_once(peers[index], WORKLOAD, prompts))
                await asyncio.sleep(2 * _EXPORT_DELAY)
                cpu[index].append(_server_cpu(peers[index]) - before)
            progress(f"{turn + 1}/{runs}: off {rates[0][-1]:.1f}, on {rates[1][-1]:.1f}")
        if not receiver.trace_exports:
            raise BenchmarkError("The traced server exported no spans.")

    rows = [["Tracing", "Tokens a second", "Server CPU a run, ms"]]
    for name, rate, seconds in zip(("off", "on"), rates, cpu, strict=True):
        rows.append([name, spread(rate, ".0f"), f"{1000 * mean(seconds):.0f}"])
    ratios = [on / off for off, on in zip(*rates, strict=True)]
    offered = threads * WORKLOAD.counted_tokens / median(rates[0])
    return (
        f"{table(rows)}\n\nOn over off, run by run: {spread(ratios, '.3f')}. "
        f"Added CPU: {(mean(cpu[1]) - mean(cpu[0])) / offered:.2%} of the cores' time."
    )


def _server_cpu(peer: PagewardenPeer) -> float:
    times = psutil.Process(peer.program.process.pid).cpu_times()
    return times.user + times.system


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.features.tracing")
