"""The samplers that need no install pass the contract."""

from contextlib import closing

import naive
import pytest
from fake_vllm import FakeVllm
from sampler_contract import ROLLOUT, SamplerContract, save_model
from vllm_helpers import at


class TestBuiltin(SamplerContract):
    @pytest.fixture(scope="class")
    @classmethod
    def parts(cls, tmp_path_factory):
        return naive.build(save_model(tmp_path_factory.mktemp("model")), rollout=ROLLOUT)


class TestVllmOnTwoFakeServers(SamplerContract):
    @pytest.fixture(scope="class")
    @classmethod
    def parts(cls, tmp_path_factory):
        path = save_model(tmp_path_factory.mktemp("model"))
        with (
            closing(FakeVllm(path)) as one,
            closing(FakeVllm(path)) as other,
            closing(naive.build(path, rollout=ROLLOUT, sampler=at(one, other))) as parts,
        ):
            yield parts
