"""Turns a plan's flat arrays into the layout that a back end takes."""

import numpy as np
from numpy.typing import NDArray

from pagewarden_engine.model.backend import StepLayout
from pagewarden_engine.protocol.cache import CacheSpec
from pagewarden_engine.protocol.step import Spans


def layout_of(spans: Spans, cache: CacheSpec, logit_rows: NDArray[np.int32]) -> StepLayout:
    """Its tokens are a copy, in which blanks may be filled in."""
    starts, lengths = np.asarray(spans.starts), np.asarray(spans.lengths)
    counts = -(-(starts + lengths) // cache.page_size)
    is_filled = np.arange(counts.max()) < counts[:, None]
    tables = np.zeros((cache.tables, *is_filled.shape), np.int32)
    tables[:, is_filled] = np.asarray(spans.pages).reshape(counts.sum(), cache.tables).T
    return StepLayout(
        np.array(spans.tokens, np.int32),
        starts,
        lengths,
        tables,
        logit_rows,
        states=np.asarray(spans.states).reshape(len(starts), 2, -1) if spans.states else None,
        adapters=np.asarray(spans.adapters) if spans.adapters else None,
    )


def last_rows_of(spans: Spans) -> NDArray[np.int32]:
    ends: NDArray[np.int32] = np.asarray(spans.lengths).cumsum(dtype=np.int32)
    return ends - 1
