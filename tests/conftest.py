from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from tests.support.server import ServerProcess

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    # Imported here, so that tests which need no model do not wait for transformers.
    from tests.support.checkpoints import write_tiny_checkpoint

    return write_tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def server(tiny_model):
    """A real server on the tiny model, shared by every test that leaves it as it found it."""
    with ServerProcess(tiny_model, cache_pages=256) as process:
        yield process.ready()


@pytest.fixture
def launch(tiny_model):
    """Starts a server for one test, and does not wait for it."""
    with ExitStack() as stack:
        yield lambda model=tiny_model, **flags: stack.enter_context(ServerProcess(model, **flags))
