"""What tinker-cookbook's recipes ask of a service at its default settings."""

import numpy as np
import pytest
import tinker
from serving import WAIT, assert_close, datum, serving, text


@pytest.fixture(scope="module")
def served(tiny_llama, tmp_path_factory):
    with serving(tiny_llama, tmp_path_factory.mktemp("state")) as running:
        yield running


def test_a_checkpoint_names_its_run_and_renderer_also_after_the_session(served):
    client, rest, metadata = served.connect(), served.rest(), {"renderer_name": "qwen3"}
    trainer = client.create_lora_training_client(served.model, 2, user_metadata=metadata).result(WAIT)
    runs = [rest.get_training_run(trainer.model_id).result(WAIT)]
    path = [trainer.save_weights_for_sampler(name).result(WAIT).path for name in ("first", "last")][-1]
    client.close("success").result(WAIT)
    assert trainer.model_id not in served.tenant().runs
    runs.append(rest.get_training_run_by_tinker_path(path).result(WAIT))
    for run in runs:
        assert (run.training_run_id, run.base_model, run.is_lora) == (trainer.model_id, served.model, True)
        assert (run.lora_rank, run.user_metadata, run.last_checkpoint) == (2, metadata, None)
    assert runs[1].last_sampler_checkpoint.tinker_path == path and runs[0].last_request_time < runs[1].last_request_time


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["importance_sampling", "cross_entropy"])
def test_a_call_of_more_tokens_than_a_request_holds_gives_the_whole_gradient(served, loss):
    def gradient_norm(count):
        """The data share all but their last target, so that the model has little to compute."""
        trainer = served.trainer()
        output = trainer.forward_backward([datum(tokens, **inputs)] * count, loss)
        stepped = trainer.optim_step(tinker.AdamParams())
        assert len(output.result(WAIT).loss_fn_outputs) == count
        return stepped.result(WAIT).metrics["grad_norm"]

    tokens, last = text(0, 1025), np.eye(1024, dtype=np.float32)[-1]
    inputs = {"weights": last} if loss == "cross_entropy" else {"advantages": last, "logprobs": -5 * last}
    assert_close(gradient_norm(2100) / gradient_norm(1), 2100, 1e-3)
