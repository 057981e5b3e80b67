import contextlib

import naive
import pytest
from fake_vllm import FakeVllm

from truestep.servers import client, pool

pytest.register_assert_rewrite("sampler_contract")


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def serve(closing, monkeypatch):
    monkeypatch.setattr(client, "_PAUSES", (0, 0))
    monkeypatch.setattr(pool, "_SECONDS_BETWEEN_POLLS", 0.02)
    return lambda path, **behaviour: closing(FakeVllm(path, **behaviour))


@pytest.fixture
def build(closing):
    return lambda path, **sections: closing(naive.build(path, **sections))
