"""The padding and the static buffers that graphs replay."""

from dataclasses import fields

import numpy as np
import pytest
import torch

from pagewarden_engine.backends.cuda.batch import make_batch
from pagewarden_engine.backends.cuda.graphs import DecodeGraphs, GraphShape, bucket_sizes
from pagewarden_engine.model.backend import StepLayout
from pagewarden_engine.protocol.cache import CacheSpec
from tests.gpu.stand_in_gpu import StandInGpu

CPU = torch.device("cpu")
PAGE_SIZE, CONTEXT = 16, 100
SPARE = 2**28  # its slots are past 32 bits


def layout_of(starts, lengths, tables, logit_rows):
    tokens = np.arange(sum(lengths)) + 5
    return StepLayout(
        *(np.array(each, np.int32) for each in (tokens, starts, lengths, tables, logit_rows))
    )


def random_decodes(random, spans):
    starts = random.integers(random.integers(1, CONTEXT), size=spans)
    tables = random.integers(SPARE, size=(spans, starts.max() // PAGE_SIZE + 1))
    return layout_of(starts, [1] * spans, tables, range(spans))


@pytest.fixture
def seen():
    return []


@pytest.fixture
def graphs(seen):
    def forward(batch):
        seen.append(batch)
        return torch.stack([batch.tokens, batch.positions], dim=1).float()

    shape = GraphShape(
        bucket_sizes(20), CacheSpec(PAGE_SIZE), CONTEXT, vocab_size=2, spare_page=SPARE
    )
    return DecodeGraphs(StandInGpu(), forward, shape)


def test_a_ragged_batch(device):
    layout = layout_of([17, 14, 0], [1, 3, 1], [[4, 2], [7, SPARE], [1, 0]], [0, 3])
    batch = make_batch(layout, PAGE_SIZE, device)
    assert batch.positions.tolist() == [17, 14, 15, 16, 0]
    assert batch.slots.tolist() == [33, 126, 127, SPARE * 16, 16]
    assert batch.query_starts.tolist() == [0, 1, 4, 5]
    assert batch.key_starts.tolist() == [0, 18, 35, 36]
    assert batch.logit_rows.tolist() == [0, 3]
    assert (batch.decodes, batch.max_query_length, batch.max_key_length) == (1, 3, 18)


@pytest.mark.parametrize("max_running", [1, 3, 4, 100, 256, 5000])
def test_buckets_reach_the_limit_and_waste_little(max_running):
    sizes = bucket_sizes(max_running)
    assert sizes == sorted(set(sizes))
    assert sizes[-1] == min(max_running, 512)
    assert max(np.diff([0, *sizes])) <= 32


def test_each_replay_sees_its_own_rows_and_clean_padding(graphs, seen):
    random = np.random.default_rng(0)
    addresses = {}
    for spans, bucket in [(20, 20), (17, 20), (3, 4), (16, 16), (9, 16), (1, 1), (4, 4), (3, 4)]:
        layout = random_decodes(random, spans)
        assert graphs.covers(layout)
        logits = graphs.run(layout)
        batch, eager = seen[-1], make_batch(layout, PAGE_SIZE, CPU)

        assert logits.T.tolist() == [layout.tokens.tolist(), layout.starts.tolist()]
        assert (batch.decodes, batch.max_query_length, batch.max_key_length) == (bucket, 1, CONTEXT)
        padding = {"tokens": 0, "positions": 0, "key_lengths": 1, "slots": SPARE * PAGE_SIZE}
        for name, value in padding.items():
            expected = getattr(eager, name).tolist() + [value] * (bucket - spans)
            assert getattr(batch, name).tolist() == expected
        assert batch.query_starts.tolist() == list(range(bucket + 1))
        assert batch.key_starts.tolist() == [0, *batch.key_lengths.cumsum(0).tolist()]
        width = layout.page_tables.shape[1]
        assert torch.equal(batch.page_tables[:spans, :width], eager.page_tables)
        assert (batch.page_tables[spans:, 0] == SPARE).all()

        values = [getattr(batch, field.name) for field in fields(batch)]
        pointers = [value.data_ptr() for value in values if torch.is_tensor(value)]
        assert addresses.setdefault(bucket, pointers) == pointers
        assert all(pointer % 16 == 0 for pointer in pointers)


def test_other_steps_are_not_covered(graphs):
    assert not graphs.covers(random_decodes(np.random.default_rng(0), 21))
    assert not graphs.covers(layout_of([0, 0], [1, 2], [[0], [1]], [0, 1]))
    assert not graphs.covers(layout_of([0, 0], [1, 1], [[0], [1]], [1]))
