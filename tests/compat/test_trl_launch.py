"""A whole script under `accelerate launch`, against the real TRL on the same completions."""

import json
import os
import socket
import subprocess
import sys

import pytest
import tiny
import toy
from trl_scripts import ends_early

SCRIPT = """
import json, os, sys
import peft, torch, transformers, trl
from trl_scripts import ROWS, Recorder, trainer, weights

path, rank = sys.argv[1], os.environ["RANK"]
# One group, cut between the processes. Their adapters start apart, as in a script that sets no seed.
args = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "num_generations": 4, "beta": 0.1}
args |= {"save_strategy": "steps", "log_completions": True}

def model():
    base = transformers.AutoModelForCausalLM.from_pretrained(path)
    torch.manual_seed(int(rank))
    return peft.get_peft_model(base, peft.LoraConfig())

class Replaying(trl.GRPOTrainer):
    def _generate_single_turn(self, *_, **__):
        return rewards.calls[self.state.global_step]["completion_ids"], None, None

ours = trainer(model(), "ours", rewards := Recorder(), args=args | {"use_cpu": False}, eval_dataset=ROWS[:1])
ours.train()
ours.args.num_generations_eval = 3  # which leaves one process without a completion
held_out = ours.evaluate(metric_key_prefix="test")
theirs = trainer(model(), "theirs", library=trl, cls=Replaying, args=args)
theirs.train()
result = {"samples": [len(ids) for ids in rewards.each("completion_ids")], "held_out": held_out["test_reward"]}
for name, done in (("ours", ours), ("theirs", theirs)):
    logs = [line[key] for line in done.state.log_history[:2] for key in ("loss", "grad_norm", "reward", "kl")]
    result[name] = [*logs, *weights(done.model).tolist()]
json.dump(result, open(f"{rank}.json", "w"))
"""


@pytest.mark.ranks
def test_two_processes_share_a_group_and_update_as_trls_do(tmp_path):
    path = tiny.save_model(tmp_path / "model", edit=ends_early)
    (tmp_path / "script.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2", "--main_process_port", port]
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *launch, "--main_process_ip", "127.0.0.1", "script.py", path]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-5000:]

    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first["ours"] == second["ours"] and first["ours"] == pytest.approx(first["theirs"], rel=1e-3, abs=1e-5)
    assert (first["samples"], second["samples"]) == ([2, 2], [2, 2, 3]) and first["held_out"] == second["held_out"]
    assert len(toy.lines(tmp_path / "ours/samples/step-000002.jsonl")) == 4
    assert (tmp_path / "ours/checkpoint-2/adapter_model.safetensors").is_file()
