"""A model that is exported layer by layer is the one that `save_pretrained` would have written."""

import naive
import pytest
import tiny
import torch
import toy
from safetensors.torch import load_file, save_file
from tiny_vision import save_vision_model

from truestep.models import weight_files
from truestep.runs.checkpoints import find_checkpoint
from truestep.training import whole_model
from truestep.training.export import export_checkpoint


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("start"), "deepseek_v3", num_hidden_layers=5)


def test_the_files_hold_the_trained_weights_under_the_checkpoints_names(start, tmp_path, monkeypatch):
    parts = naive.build(start, steps=1, optimizer={"lr": 0.01}, rollout={"max_new_tokens": 4})
    parts.update(parts.algorithm.examples(naive.sample(parts, ["hi"]), [[0, 1, 2]]), 1)
    parts.model.module.save_pretrained(tmp_path / "own")
    monkeypatch.setattr(weight_files, "_MOVED_AT_ONCE", 1000)
    parts.save(tmp_path / "one")
    expected = load_file(tmp_path / "own/model.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "one/model.safetensors"), expected, rtol=0, atol=0)

    monkeypatch.setattr(weight_files, "FILE_BYTES", 100_000)
    parts.save(tmp_path / "several")
    assert len(list((tmp_path / "several").glob("model-*-of-*.safetensors"))) > 2
    torch.testing.assert_close(naive.load(tmp_path / "several").state_dict(), parts.model.module.state_dict())


def test_no_more_than_one_layer_is_copied_into_memory(start, tmp_path, monkeypatch):
    run, copied = toy.train(start, tmp_path / "run", steps=1).path, []
    write, add = whole_model.write_trained, weight_files.ModelWriter.add

    def watched(mapped, *others):
        at_first = {weight: weight.data_ptr() for weight in mapped.module.parameters()}

        def noting(writer, tensors):
            copied.append(sum(weight.numel() for weight, place in at_first.items() if weight.data_ptr() != place))
            add(writer, tensors)

        monkeypatch.setattr(weight_files.ModelWriter, "add", noting)
        write(mapped, *others)

    monkeypatch.setattr("truestep.training.export.write_trained", watched)
    export_checkpoint(find_checkpoint(str(run)), tmp_path / "again")
    assert len(copied) == 6 and sum(copied) == naive.load(start).num_parameters()


def with_an_fp32_weight(folder):
    file = tiny.save_model(folder, "qwen3_5_text") + "/model.safetensors"
    weights = {name: x if "A_log" in name else x.bfloat16() for name, x in load_file(file).items()}
    save_file(weights, file, metadata={"format": "pt"})
    return str(folder)


def with_layers_that_share_weights(folder):
    layers = {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2, "num_mem_blocks": 1}
    mamba = {"n_mamba_heads": 2, "mamba_d_state": 4, "use_mamba_kernels": False, "chunk_size": 8}
    return tiny.save_model(folder, "zamba2", adapter_rank=2, num_key_value_heads=4, **layers, **mamba)


def with_transposed_experts(folder):
    return save_vision_model(folder, "qwen3_vl_moe", **tiny.EXPERTS)


@pytest.mark.parametrize(
    ("save", "targets"),
    [
        (with_an_fp32_weight, ["q_proj"]),
        (with_layers_that_share_weights, None),
        (with_transposed_experts, ["experts.gate_up_proj", "experts.down_proj"]),
    ],
)
def test_a_model_that_has_learnt_nothing_is_exported_as_it_was(tmp_path, save, targets):
    start, lora = save(tmp_path / "start"), targets and {"rank": 2, "targets": targets}
    run = toy.train(start, tmp_path / "run", steps=1, optimizer={"lr": 0.0}, model={"lora": lora}).path
    export_checkpoint(find_checkpoint(str(run)), tmp_path / "whole", merge=True)
    torch.testing.assert_close(toy.weights(tmp_path / "whole"), toy.weights(start), rtol=0, atol=0, check_dtype=False)
