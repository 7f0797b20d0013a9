"""Projects the clients' policy for replicas to a large fleet, by simulation.

It starts no server, and one seed always gives the same figures. Times are in simulated seconds.
"""

from statistics import fmean, quantiles

import click

from benchmarks.features.fleet_model import Fleet, Policy, Result, Scenario
from benchmarks.harness.command import progress
from benchmarks.harness.table import table

POLICIES = {
    "No affinity": Policy(affinity=False),
    "Never moves on": Policy(patience=None),
    "Ours": Policy(),
}
VARIANTS = {
    "Waits 0 s": Policy(patience=0),
    "Ours": Policy(),
    "Waits 3 s": Policy(patience=3),
    "Ring of 1,024": Policy(ring_size=1024),
}
_COLUMNS = [
    *("Load", "Policy", "Computed / ideal", "Mean wait", "p99 wait", "Mean first token"),
    *("Busiest / mean", "Refused"),
]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--replicas", type=click.IntRange(10, 1000), default=100)
@click.option("--seed", type=int, default=0)
@click.option("--variants", is_flag=True, help="Vary the policy's constants instead.")
def main(replicas: int, seed: int, variants: bool) -> None:
    scenarios = [Scenario(replicas, utilization) for utilization in (0.3, 0.5, 0.7, 0.85)]
    scenarios.append(Scenario(replicas, 0.7, lost=replicas // 10))
    rows = [_COLUMNS]
    for scenario in scenarios:
        load = f"{scenario.utilization:.0%}" + (f", {scenario.lost} lost" if scenario.lost else "")
        progress(load)
        for name, policy in (VARIANTS if variants else POLICIES).items():
            rows.append([load, name, *_figures(Fleet(scenario, policy, seed).run())])
    click.echo(table(rows))


def _figures(result: Result) -> list[str]:
    figures = (
        result.computed / result.ideal,
        fmean(result.waits),
        quantiles(result.waits, n=100)[-1],
        fmean(result.first_tokens),
        max(result.busy_seconds) / fmean(result.busy_seconds),
    )
    refused = result.refused / (result.refused + len(result.waits))
    return [*(f"{figure:.2f}" for figure in figures), f"{refused:.1%}"]


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.features.fleet")
