import pytest

from support.checkpoints import save_tiny
from support.dialects import scripted_model


@pytest.fixture(scope="session")
def long_tiny(tmp_path_factory):
    """A token is a byte, and the context has room for an agent's tools."""
    return save_tiny(tmp_path_factory.mktemp("long"), "mistral", max_position_embeddings=8192, sliding_window=None)


@pytest.fixture(scope="module")
def served_model(long_tiny):
    with scripted_model(long_tiny, context=8192, served_model_name=("main", "org/alias")) as model:
        yield model


@pytest.fixture
def model(served_model):
    served_model.says = "Done."
    return served_model
