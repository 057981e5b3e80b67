import contextlib
import gc
import os

import pytest
from hypothesis import settings

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Every run collects garbage, and would spend a third of its time searching the libraries for it."""
    gc.freeze()


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tiny import save_model

    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """The command line, in a fresh folder. Gives what it printed."""
    from truestep.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as leaving:
            main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert leaving.value.code == status, printed.err
        return printed.err if status else printed.out

    return run


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def serve(closing, monkeypatch):
    from fake_vllm import FakeVllm

    monkeypatch.setattr("truestep.servers.client._PAUSES", (0, 0))
    monkeypatch.setattr("truestep.servers.pool._SECONDS_BETWEEN_POLLS", 0.02)
    return lambda path, **behaviour: closing(FakeVllm(path, **behaviour))


@pytest.fixture
def build(closing):
    import naive

    return lambda path, **sections: closing(naive.build(path, **sections))


@pytest.fixture(scope="session")
def published():
    """Gives the folders of models of the hub, without their weights, and skips the test where they cannot be had."""
    from truestep.errors import UserError
    from truestep.models.config import PretrainedConfig
    from truestep.models.hub import local_copy

    def folders(*names):
        try:
            return [local_copy(PretrainedConfig(path=name)) for name in names]
        except UserError as error:
            pytest.skip(str(error))

    return folders
