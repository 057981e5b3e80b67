import contract
import pytest


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return contract.save_models(tmp_path_factory.mktemp("models"))
