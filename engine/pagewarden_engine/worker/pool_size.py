"""Decides how many pages the pool has."""

from pagewarden_engine.errors import StartupError
from pagewarden_engine.scheduling.pages import pages_for
from pagewarden_engine.worker.messages import WorkerConfig

DEFAULT_SHARE = 0.25  # of spare memory: on a CPU, other programs need it too
_KV_BYTES = 2 * 2  # a key and a value, of 16 bits each


def pool_pages(config: WorkerConfig, page_size: int, max_running: int, spare_bytes: int) -> int:
    """Raises StartupError rather than promise pages that `spare_bytes` cannot hold."""
    model = config.model
    page_bytes = model.layers * page_size * model.kv_heads * model.head_dim * _KV_BYTES
    if config.cache_pages is not None:
        flag, pages = "--cache-pages", config.cache_pages
    elif config.cache_memory is not None:
        flag, pages = "--cache-memory", config.cache_memory // page_bytes
        if pages == 0:
            raise StartupError(
                f"--cache-memory is less than one page, which is {page_bytes} bytes."
            )
    else:
        most_needed = max_running * pages_for(config.max_context, page_size)
        pages = max(min(int(spare_bytes * DEFAULT_SHARE) // page_bytes, most_needed), 1)
        flag = "--model"

    if pages * page_bytes > spare_bytes:
        raise StartupError(
            f"{flag}: a pool of {pages} pages takes {pages * page_bytes / 2**20:,.0f} MiB, and "
            f"{spare_bytes / 2**20:,.0f} MiB are left once the weights are loaded."
        )
    return pages
