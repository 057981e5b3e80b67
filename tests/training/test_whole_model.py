"""A model that is exported layer by layer is the one that `save_pretrained` would have written."""

import naive
import pytest
import tiny
import torch
import toy
from safetensors.torch import load_file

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
