"""The model behind the projection to a large fleet, on cases whose answers are known."""

import pytest

from benchmarks.features.fleet_model import END, PLACES, WARM_UP, Fleet, Policy, Scenario


def run(policy, seed=0, **scenario):
    return Fleet(Scenario(**{"replicas": 4, "utilization": 0.1} | scenario), policy, seed).run()


def test_a_quiet_fleet_with_affinity_is_one_ideal_cache_at_the_load_asked_for():
    result = run(Policy(), replicas=20)
    assert result.computed == result.ideal
    assert sum(result.busy_seconds) == pytest.approx(0.1 * 20 * PLACES * (END - WARM_UP), rel=0.15)


def test_scattering_and_losing_replicas_cost_tokens_but_no_turn():
    for result in (run(Policy(affinity=False)), run(Policy(), lost=2)):
        assert result.computed > result.ideal
        assert not result.refused


def test_a_seed_fixes_the_result():
    assert run(Policy()) == run(Policy()) != run(Policy(), seed=1)
