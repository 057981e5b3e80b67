"""The real TRL is given the completions that truestep drew. Both must log the same, and end at the same weights."""

import agents
import datasets
import peft
import playground
import pytest
import tiny
import torch
import transformers
import trl
from trl.trainer import grpo_trainer
from trl_scripts import ROWS, Recorder, ends_early, trainer, weights

from truestep.compat.trl import order

OFF_POLICY = {"num_iterations": 2, "learning_rate": 1.0, "epsilon": 0.02}
CASES = {
    "defaults, for three epochs of rows that do not divide": {"max_steps": -1, "logging_steps": 2},
    "several updates on a round, with a schedule and decay": OFF_POLICY
    | {"steps_per_generation": 2, "per_device_train_batch_size": 3, "max_steps": 5, "epsilon_high": 0.05}
    | {"lr_scheduler_type": "cosine", "warmup_steps": 0.3, "weight_decay": 0.1, "max_grad_norm": 0.5},
    "several rounds in an update, and a short one at an epoch's end": {"steps_per_generation": 1, "max_steps": 3}
    | {"gradient_accumulation_steps": 2, "loss_type": "dr_grpo", "scale_rewards": False, "shuffle_dataset": False},
    "rounds that straddle updates": OFF_POLICY | {"steps_per_generation": 1, "gradient_accumulation_steps": 3},
    "bnpo": OFF_POLICY
    | {"loss_type": "bnpo", "gradient_accumulation_steps": 2, "delta": 1.03, "scale_rewards": "batch"}
    | {"mask_truncated_completions": True},
    "gspo, with a KL": OFF_POLICY | {"loss_type": "grpo", "importance_sampling_level": "sequence", "beta": 0.5},
    "a moving reference": {"beta": 2.0, "use_bias_correction_kl": False, "sync_ref_model": True, "max_steps": 4}
    | {"ref_model_sync_steps": 2, "temperature": 0.7},
    "cispo": OFF_POLICY | {"loss_type": "cispo", "epsilon_high": 1.02},
    "sapo": OFF_POLICY | {"loss_type": "sapo", "sapo_temperature_neg": 3.0, "off_policy_mask_threshold": 0.05},
    "vespo": OFF_POLICY | {"loss_type": "vespo", "multi_objective_aggregation": "normalize_then_sum"},
    "luspo, by SGD": {"loss_type": "luspo", "importance_sampling_level": "sequence", "optim": "sgd"},
    "entropy": {"entropy_coef": 0.1, "top_entropy_quantile": 0.5, "gradient_accumulation_steps": 2},
}
TIMES = ("step_time", "runtime", "per_second", "total_flos")
UNLOGGED = ("policy_loss", "entropy_coef", "vespo/phi_seq_mean")


def for_odd_rows(number, completion_ids, log_metric, **_):
    log_metric("first", number[0])
    return [len(ids) if row % 2 else None for row, ids in zip(number, completion_ids, strict=True)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), "qwen2", edit=ends_early)


@pytest.fixture(autouse=True)
def _unshuffled(monkeypatch):
    """TRL deals a round to its updates by torch's global generator."""
    monkeypatch.setattr(grpo_trainer, "shuffle_sequence_dict", lambda batch: batch)
    monkeypatch.setattr(order, "shuffled_places", lambda count, _: list(range(count)))
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


def replaying(rounds):
    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [list(ids) for ids in next(rounds)], None, None

    return Replaying


def assert_agree(tmp_path, model, others=(), turns=None, args=(), **arguments):
    """`model` makes one. Returns what the first reward was given, by truestep and by TRL."""
    args, (own, other) = {"reward_weights": [1.0, *[0.3] * len(others)]} | dict(args), (Recorder(), Recorder())
    ours = trainer(model(), tmp_path / "ours", [own, *others], args=args, **arguments)
    start, output = weights(ours.model), ours.train()
    cls = replaying(iter(turns or own.each("completion_ids")))
    theirs = trainer(model(), tmp_path / "theirs", [other, *others], trl, cls, args=args, **arguments)
    assert output.global_step == theirs.train().global_step

    assert (weights(ours.model) - weights(theirs.model)).norm() < 2e-4 * (weights(theirs.model) - start).norm()
    for line, expected in zip(ours.state.log_history, theirs.state.log_history, strict=True):
        expected = {key: value for key, value in expected.items() if not key.endswith((*TIMES, *UNLOGGED))}
        if line.get("frac_reward_zero_std"):  # such groups are not computed, so their entropy is an estimate
            assert line["entropy"] == pytest.approx(expected.pop("entropy"), abs=0.7)
        for key, value in expected.items():
            assert line[key] == (None if value is None else pytest.approx(value, rel=2e-3, abs=1e-5)), key
    for name in ("step", "prompts", "completions", "completion_ids", "number"):
        assert own.each(name) == other.each(name)
    assert own.calls[0].keys() == other.calls[0].keys()
    return own, other


@pytest.mark.parametrize("case", CASES)
def test_losses_metrics_and_updates_are_trls(path, tmp_path, case):
    assert_agree(tmp_path, lambda: path, [for_odd_rows], args=CASES[case])


def test_strings_from_a_stream_are_trls_and_a_reward_model_reads_them_alike(path, tmp_path):
    rows = datasets.Dataset.from_list([row | {"prompt": row["prompt"][0]["content"]} for row in ROWS])
    classifier = tiny.save_classifier(tmp_path / "classifier")
    assert_agree(tmp_path, lambda: path, [classifier], rows=rows.to_iterable_dataset(), args={"max_steps": 3})


@pytest.mark.parametrize("is_new", [True, False])
def test_an_adapter_and_its_reference_are_trls(path, tmp_path, is_new):
    def model():
        torch.manual_seed(0)
        base = transformers.AutoModelForCausalLM.from_pretrained(path)
        return base if is_new else peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False))

    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tiny.save_classifier(tmp_path / "c"))
    arguments = {"peft_config": peft.LoraConfig()} if is_new else {}
    assert_agree(tmp_path, model, [classifier], args={"beta": 1.0, "max_steps": 3}, **arguments)


def test_an_evaluation_is_trls(path, tmp_path):
    args = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4, "beta": 0.5}
    held_out = datasets.Dataset.from_list([ROWS[3], ROWS[3]])  # TRL shuffles them
    assert_agree(tmp_path, lambda: path, args=args, eval_dataset=held_out)


class Counter:
    reset, step, get_reward = playground.Counter.reset, playground.Counter.step, playground.Counter.get_reward
    _note = playground.Counter._note


def test_episodes_are_trls(tmp_path, monkeypatch):
    """The second one's last call is past the limit, and is not run."""
    path = agents.save_agent(tmp_path / "model", "qwen2_5")
    tokenizer, family = transformers.AutoTokenizer.from_pretrained(path), agents.FAMILIES["qwen2_5"]
    step = '<tool_call>\n{"name": "step", "arguments": {"by": 3}}\n</tool_call><|im_end|>'
    plays = [[family.call, family.answer], [step, step]]
    agents.dictate(monkeypatch, tokenizer, lambda *place: plays[place[-2]][place[-1]])
    turns = [[tokenizer.encode(play[turn]) for play in plays] for turn in range(2)] * 2
    args = {"per_device_train_batch_size": 2, "max_completion_length": 300, "max_tool_calling_iterations": 1}
    parts = {"tools": [playground.add], "environment_factory": Counter}
    own, other = assert_agree(tmp_path, lambda: path, turns=turns, args=args, **parts)
    for recorder in (own, other):
        first, second = recorder.each("environments")
        assert [one.count for one in second] == [0, 3] and first == second
