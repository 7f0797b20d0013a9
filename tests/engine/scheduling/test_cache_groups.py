"""Windows and recurrent states: what they take, and what of them is found again."""

from itertools import combinations

import pytest

from pagewarden_engine.checkpoint.design import DeltaRule
from pagewarden_engine.protocol.cache import CacheSpec
from pagewarden_engine.protocol.cache_layout import Keys, history_tiles, matrix_tiles
from pagewarden_engine.scheduling.states import SNAPSHOT_EVERY
from tests.engine.scheduling.rig import Rig

FULL, RULE = Keys(1, 2), DeltaRule(1, 1, key_dim=1, value_dim=2, taps=2)
RECURRENT = [RULE, FULL]


def gemma(layers, local, full=None):
    return [
        local if (index + 1) % 6 else full or Keys(local.kv_heads, local.head_dim)
        for index in range(layers)
    ]


MODELS = {
    "gemma-3-1b": gemma(26, Keys(1, 256, 512)),
    "gemma-3-4b": gemma(34, Keys(4, 256, 1024)),
    "gemma-3-12b": gemma(48, Keys(8, 256, 1024)),
    "gemma-3-27b": gemma(62, Keys(16, 128, 1024)),
    "gemma-4-31b": gemma(60, Keys(16, 256, 1024), Keys(4, 512)),
    "qwen3-next": [*[DeltaRule(16, 32, 128, 128, 4)] * 3, Keys(2, 256)] * 12,
    "with a draft": [Keys(32, 64)] * 24 + [Keys(3, 64)] * 30,
}


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("model", MODELS)
def test_layers_do_not_overlap_and_waste_little(model, dtype):
    layers = MODELS[model]
    layout = CacheSpec(16, layers, dtype).layout
    spans = [
        (table, range(offset, offset + 16 * layers[layer].token_bytes(dtype)))
        for layer, (table, offset) in layout.places.items()
    ]
    assert all(span.stop <= layout.page_bytes for _, span in spans)
    for layer, first in layout.first_tiles.items():
        end = first + matrix_tiles(layers[layer]) + history_tiles(layers[layer])
        assert end <= layout.state_pages * layout.tiles_per_page
        spans.append(("state", range(first, end)))
    assert len(spans) == len(layers)
    assert all(a != b or one.stop <= other.start for (a, one), (b, other) in combinations(spans, 2))
    assert all(layout.windows[at.table] == layers[n].window for n, at in layout.places.items())
    assert layout.waste <= 1.06


@pytest.mark.parametrize("model", ["gemma-3-12b", "gemma-3-27b"])
def test_windows_let_four_times_as_many_long_requests_into_the_same_memory(model):
    def size(layers):
        cache = CacheSpec(16, layers, step_tokens=256)
        return cache.required_pages([31_000], 1, 1000) * cache.page_bytes

    whole = [Keys(each.kv_heads, each.head_dim) for each in MODELS[model]]
    assert size(whole) >= 4 * size(MODELS[model])


def computed(rig, prompt, budget=1, **options):
    request = rig.submit(prompt, budget, **options)
    return rig.finish() - (budget - 1), [*prompt, *request.choices[0].output]


def test_a_long_answer_holds_only_its_window_and_is_found_again():
    rig = Rig(total_pages=16, step_tokens=4, layers=[Keys(1, 2, window=8)])
    _, chat = computed(rig, range(100, 140), budget=200)
    assert computed(rig, [*chat, 7, 7])[0] <= 4 + 2


def test_a_prefix_whose_window_was_evicted_is_no_hit():
    rig = Rig(total_pages=48, step_tokens=4, layers=[Keys(1, 2, window=8), FULL])
    computed(rig, range(100, 220))
    assert computed(rig, [*range(100, 120), 7])[0] == 21
    assert computed(rig, [*range(100, 220), 7])[0] == 1


@pytest.mark.parametrize("answer", [5, 130, 700])
def test_a_follow_up_turn_repeats_little_of_a_recurrent_chat(answer):
    rig = Rig(total_pages=1024, step_tokens=64, layers=RECURRENT)
    _, chat = computed(rig, range(1000, 1999), answer)
    assert computed(rig, [*chat, *range(50)])[0] <= 50 + SNAPSHOT_EVERY
    # A template may write the last turn's opening differently once it is history.
    assert computed(rig, [*range(1000, 1995), *range(50)])[0] <= 50 + 8


def test_a_shared_system_prompt_gets_a_snapshot_once_it_is_seen_twice():
    rig = Rig(total_pages=1024, step_tokens=512, layers=RECURRENT)
    costs = [computed(rig, [*range(1000, 1300), *[user] * 40])[0] for user in range(3)]
    assert costs == [340, 340, 40]


@pytest.mark.parametrize(("prompt", "answer"), [(1, 2000), (2000, 1)])
def test_a_long_recurrent_request_does_not_flush_the_cache_with_its_snapshots(prompt, answer):
    wide = DeltaRule(1, 4, key_dim=1, value_dim=160, taps=2)
    size = CacheSpec(4, [wide, FULL], "float32").state_pages
    rig = Rig(total_pages=530 + 6 * size, step_tokens=256, layers=[wide, FULL])
    computed(rig, range(100, 140))
    computed(rig, [1] * prompt, answer)
    assert rig.ledger.evicted > size
    assert computed(rig, range(100, 140))[0] == 8


@pytest.mark.parametrize("shared", [40, 400], ids=["within the window", "far past it"])
def test_a_shared_prompt_costs_a_windowed_model_no_more_than_another(shared):
    def cost(layers):
        rig = Rig(total_pages=1024, layers=layers)
        first = rig.submit([*range(1000, 1000 + shared), 1], budget=15)
        while not first.generated:
            rig.step()
        before = rig.ledger.available
        rig.submit([*range(1000, 1000 + shared), 2], budget=15)
        return (before - rig.ledger.available) * rig.scheduler.config.cache.page_bytes

    assert cost([Keys(1, 2, window=64), FULL]) == cost([FULL, FULL])


def test_a_window_is_published_whole_when_steps_overlap():
    rig = Rig(total_pages=1024, step_tokens=64, layers=[Keys(1, 2, window=8), FULL])
    rig.submit(range(1000, 1400), budget=1)
    plans = []
    while rig.scheduler.running:
        while plan := rig.scheduler.plan(0):
            plans.append(plan)
        rig.scheduler.apply(rig.worker.run(plans.pop(0), {}), 0)
    assert rig.submit([*range(1000, 1100), 7]).cached_tokens == 100


def test_a_prefix_that_is_computed_again_outlives_its_older_copy():
    rig = Rig(total_pages=64, step_tokens=64)
    for prompt, options in [(range(100, 181), {}), (range(100, 181), {"prompt_logprobs": True})]:
        computed(rig, prompt, **options)
    computed(rig, range(200, 361))
    assert computed(rig, range(100, 181))[0] == 1
