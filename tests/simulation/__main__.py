"""Runs the simulation at length, on every core."""

import argparse
from collections import Counter
from multiprocessing import Pool

from tests.simulation.world import kind_of, simulate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    seeds, requests = [], 0
    while requests < options.requests:
        seeds.append(options.seed + len(seeds))
        requests += kind_of(seeds[-1]).REQUESTS
    with Pool() as pool:
        seen = sum(pool.imap_unordered(simulate, seeds, chunksize=50), Counter())
    for event, count in seen.most_common():
        print(f"{count:>12,} {event}")
    print(f"Seeds {seeds[0]} to {seeds[-1]} passed.")


if __name__ == "__main__":
    main()
