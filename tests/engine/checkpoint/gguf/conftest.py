import pytest

from tests.support.gguf_files import convert


@pytest.fixture(scope="session")
def tiny_gguf(tiny_model):
    return convert(tiny_model)
