"""Holds each token of an asynchronous run to the weights that it names."""

import copy

import naive
import torch
import toy

from truestep.training.loop import Loop


def keep_weights(monkeypatch):
    """By step, filled as runs go on."""
    kept, after_update = {}, Loop.after_update

    def keep(loop, step, *others):
        kept[step] = {name: weight.clone() for name, weight in loop._parts.engine.weights()}
        after_update(loop, step, *others)

    monkeypatch.setattr(Loop, "after_update", keep)
    return kept


def model_at(path, weights, scale=1.0):
    """`scale` is an adapter's."""
    model = copy.deepcopy(naive.load(path)).requires_grad_(False)
    for name, weight in weights.items():
        layer, is_adapter, _ = name.partition(".lora_A")
        if is_adapter:
            model.get_submodule(layer).weight += scale * weights[name.replace("lora_A", "lora_B")] @ weight
        elif "lora_" not in name:
            model.get_parameter(name).copy_(weight)
    return model


def all_lines(result):
    steps = [line["step"] for line in result.metrics if line["step"]]
    return [(step, line) for step in steps for line in toy.samples(result, step)]


def of_tokens(line, field):
    return [value for value in line[field] if value is not None]


def logprobs_under(model, line, temperature=1.0):
    supports = [one or [token] for one, token in zip(line.get("supports", ()), line["completion_ids"], strict=False)]
    logprobs = naive.logprobs(model, toy.as_sample(line | {"supports": supports}), temperature)
    return logprobs[torch.tensor([one is not None for one in line["logprobs"]])]


def gaps(result, path, kept, shift=0, temperature=1.0, scale=1.0):
    """Of every sampled token, from the model's own forward at its version, or at one `shift` steps earlier."""
    models, found = {step: model_at(path, kept.get(step, {}), scale) for step in (0, *kept)}, []
    for _, line in all_lines(result):
        versions, recorded = (torch.tensor(of_tokens(line, field)) for field in ("versions", "logprobs"))
        for version in set(versions.tolist()) - set(range(shift)):
            found.append((logprobs_under(models[version - shift], line, temperature) - recorded)[versions == version])
    return torch.cat(found).abs()


def switches_in_a_turn(result):
    pairs = (zip(line["versions"], line["versions"][1:], strict=False) for _, line in all_lines(result))
    return sum(None not in pair and pair[0] != pair[1] for its in pairs for pair in its)


def prompts_by_step(result):
    return [[line["prompt"] for line in toy.samples(result, one["step"])] for one in result.metrics if one["step"]]
