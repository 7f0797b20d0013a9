import grpc
import pytest

from pagewarden.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.faults import Switches
from tests.support.server import ServerProcess


@pytest.fixture
def client(server):
    yield server.client
    server.assert_idle()


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address) as opened:
        yield opened


@pytest.fixture
def stub(channel):
    return InferenceServiceStub(channel)


@pytest.fixture(scope="session")
def switches(tmp_path_factory):
    return Switches(tmp_path_factory.mktemp("switches"))


@pytest.fixture(scope="session")
def _faulty_process(tiny_model, switches):
    flags = {"cache_pages": 32, "max_queue": 2, "step_tokens": 32}
    with ServerProcess(tiny_model, **flags, **switches.server_options) as process:
        yield process.ready()


@pytest.fixture
def faulty(_faulty_process):
    """A server of 512 tokens that obeys `switches`. It must come out of each test unharmed."""
    yield _faulty_process
    _faulty_process.assert_idle()
    assert _faulty_process.client.complete("Hello", max_tokens=2).choices[0].finish_reason
