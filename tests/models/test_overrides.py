"""`model.override_config` reaches the trainer, vLLM and the export."""

import json

import naive
import pytest
import tiny
import torch
import toy
import transformers
from tiny_vision import save_vision_model

from truestep.errors import UserError
from truestep.models.config import ModelConfig
from truestep.models.loading import read_architecture
from truestep.models.overrides import overridden
from truestep.servers.command import Command, server_commands
from truestep.servers.config import ServerConfig

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
OVERRIDES = {"rope_scaling": YARN, "max_position_embeddings": 8192}


def test_a_model_computes_and_is_exported_as_if_its_config_had_the_entries(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048, "rope_theta": 10000.0}
    plain = tiny.save_model(tmp_path / "plain")
    scaled = naive.load(tiny.save_model(tmp_path / "scaled", rope_parameters=rope, max_position_embeddings=8192))
    ((rollout,),) = naive.sample(naive.build(plain, model={"override_config": OVERRIDES}), ["hi"], 1, max_new_tokens=9)
    assert torch.allclose(rollout.logprobs, naive.logprobs(scaled, rollout), atol=1e-5)
    assert not torch.allclose(rollout.logprobs, naive.logprobs(naive.load(plain), rollout), atol=1e-3)
    run = toy.train(plain, tmp_path / "run", steps=1, model={"override_config": OVERRIDES}).path
    assert naive.load(run / "model").config.rope_parameters == rope


def test_an_entry_of_the_decoder_is_found_there_and_vllm_is_told(tmp_path):
    model = ModelConfig(path=save_vision_model(tmp_path, "qwen3_vl"), override_config={"max_position_embeddings": 99})
    assert read_architecture(model).text_config.max_position_embeddings == 99
    server = ServerConfig(url="http://127.0.0.1:1")
    (command,) = server_commands("sampler", server, model, torch.device("cpu"), Command({}, []))
    (told,) = (json.loads(word.partition("=")[2]) for word in command.words if word.startswith("--hf-overrides"))
    assert told["text_config"]["max_position_embeddings"] == 99


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"max_position_embedings": 9}, "no such entry.*max_position_embeddings"),
        ({"intermediate_size": 64}, "changes the shape of model.layers.0.mlp"),
        ({"hidden_size": "wide"}, "the model's config refuses it"),
    ],
)
def test_an_entry_that_cannot_apply_is_refused(tiny_llama, entries, message):
    with pytest.raises(UserError, match=message):
        naive.build(tiny_llama, model={"override_config": entries})


def test_the_rope_keeps_its_base_and_an_entry_without_effect_is_refused():
    def changed(family, entries, **config):
        return overridden(transformers.AutoConfig.for_model(family, **config), entries, "key").rope_parameters

    scaled = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6}
    assert changed("qwen2", {"rope_scaling": None}, rope_parameters=scaled) == {
        "rope_type": "default",
        "rope_theta": 1e6,
    }
    by_layer = changed("gemma3_text", {"rope_parameters": {"full_attention": {"type": "linear", "factor": 2.0}}})
    assert by_layer["full_attention"] == scaled and by_layer["sliding_attention"]["rope_type"] == "default"
    with pytest.raises(UserError, match="one for each type of layer"):
        changed("gemma3_text", {"rope_scaling": YARN})
    with pytest.raises(UserError, match="layer_types overrule it"):
        changed("qwen2", {"use_sliding_window": True})
