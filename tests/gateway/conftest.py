import pytest

from tests.gateway.harness import GatewayProcess, Http, ScriptedModel
from tests.support.faults import Switches
from tests.support.server import ServerProcess
from tests.support.tool_checkpoint import write_tool_checkpoint

ORIGIN = "https://chat.example.com"


@pytest.fixture(scope="session")
def switches(tmp_path_factory):
    return Switches(tmp_path_factory.mktemp("switches"))


@pytest.fixture(scope="session")
def tool_model(tmp_path_factory):
    return write_tool_checkpoint(tmp_path_factory.mktemp("tools"))


@pytest.fixture(scope="session")
def _served(tool_model, switches):
    flags = {"cache_pages": 128, "http_listen": "127.0.0.1:0"}
    with ServerProcess(tool_model, **flags, **switches.server_options) as process:
        yield Http(process.ready())


@pytest.fixture
def http(_served):
    """A real server's own gateway. Its model reasons and calls tools, and it obeys `switches`."""
    yield _served
    _served.process.assert_idle()
    assert not [
        line for line in _served.process.logged("incident") if "pagewarden_gateway" in str(line)
    ]
    assert not _served.process.logged("gateway_lost")


@pytest.fixture
def grpc_client(http):
    return http.process.client


@pytest.fixture(scope="session")
def _scripted():
    server = ScriptedModel()
    flags = {"header_timeout": 1, "stall_timeout": 1, "cors_origin": ORIGIN}
    with GatewayProcess(server.address, **flags) as process:
        yield server, Http(process)
    server.stop()


@pytest.fixture
def script(_scripted):
    server, _ = _scripted
    server.messages, server.error, server.hold = [], None, False
    server.hung_up.clear()
    return server


@pytest.fixture
def front(_scripted, script):
    """An impatient `pagewarden gateway`, in front of `script`."""
    _, gateway = _scripted
    yield gateway
    assert '"level": "error"' not in gateway.process.log_text
