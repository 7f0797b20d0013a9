"""The five failures and the loss of a worker, on a Q4_K_M file with the 8-bit cache."""

import pytest

from tests.service.conftest import faulty, switches  # noqa: F401
from tests.service.test_five_failures import *  # noqa: F403
from tests.service.test_worker_loss import *  # noqa: F403
from tests.support.checkpoints import write_tiny_checkpoint
from tests.support.server import ServerProcess

SIZES = {"hidden_size": 256, "intermediate_size": 256}  # the least that K-quants fit


@pytest.fixture(scope="module")
def file(quantized, tmp_path_factory):
    return quantized(write_tiny_checkpoint(tmp_path_factory.mktemp("tiny"), **SIZES), "Q4_K_M")


@pytest.fixture(scope="module")
def wide_model(quantized, tmp_path_factory):
    sizes = SIZES | {"vocab_size": 1024, "max_position_embeddings": 8192}
    return quantized(write_tiny_checkpoint(tmp_path_factory.mktemp("wide"), **sizes), "Q4_K_M")


@pytest.fixture
def launch(launch, file):
    return lambda model=file, **flags: launch(model, cache_dtype="int8", **flags)


def serve(model, **flags):
    with ServerProcess(model, cache_dtype="int8", **flags) as process:
        assert process.ready().client.model_info().weight_format == "Q4_K+Q6_K"
        yield process


@pytest.fixture(scope="module")
def server(file):
    yield from serve(file, cache_pages=256)


@pytest.fixture(scope="module")
def small_pool(wide_model):
    yield from serve(wide_model, cache_pages=32, max_context=512)


@pytest.fixture(scope="module")
def _faulty_process(file, switches):  # noqa: F811
    yield from serve(file, cache_pages=32, max_queue=2, step_tokens=32, **switches.server_options)
