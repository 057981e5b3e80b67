"""What the tests of `truestep.trl` share: rows, rewards, and one call that builds either library's trainer."""

import datasets
import torch

import truestep.trl

ROWS = [{"prompt": [{"role": "user", "content": "Go" + " on" * n}], "number": n} for n in range(7)]
# So large an epsilon makes AdamW's updates follow the gradient's size, and not only its sign.
SETTINGS = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
SETTINGS |= {"learning_rate": 0.3, "adam_epsilon": 1.0, "max_steps": 2, "max_completion_length": 6}
SETTINGS |= {"num_generations": 2, "per_device_train_batch_size": 4}


def low_ids(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def ends_early(model):
    """For `save_model`: completions then differ in length."""
    model.generation_config.eos_token_id = [1, *range(200, 240)]


class Recorder:
    """A reward of weight 0 would do as well. It keeps what it is given."""

    __name__ = "recorded"

    def __init__(self):
        self.calls = []

    def __call__(self, **given):
        self.calls.append(given | {"step": given["trainer_state"].global_step})
        return low_ids(given["completion_ids"])

    def each(self, name):
        return [call[name] for call in self.calls]


def trainer(model, output, rewards=low_ids, library=truestep.trl, cls=None, rows=ROWS, args=(), **arguments):
    config = library.GRPOConfig(str(output), **SETTINGS | dict(args))
    rows = datasets.Dataset.from_list(rows) if isinstance(rows, list) else rows
    return (cls or library.GRPOTrainer)(model, rewards, config, rows, **arguments)


def weights(model):
    trained = (weight for name, weight in model.named_parameters() if weight.requires_grad and ".ref." not in name)
    return torch.cat([weight.detach().flatten().float() for weight in trained])
