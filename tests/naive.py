"""The independent reference: a model's own forward, one sequence at a time, with full logits and a masked softmax."""

import torch
import transformers

import truestep


def load(path, dtype=torch.float32):
    sees = hasattr(transformers.AutoConfig.from_pretrained(path), "vision_config")
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return auto.from_pretrained(path, dtype=dtype, attn_implementation="eager", experts_implementation="eager").eval()


def logits(module, prompt, ids):
    """[T, head rows], row t predicting ids[t]."""
    sequence = torch.cat([torch.as_tensor(prompt.ids), torch.as_tensor(ids)])[None]
    images = dict(prompt.vision)
    if "image_grid_thw" in images:
        images["mm_token_type_ids"] = (sequence == module.config.image_token_id).int()
    return module(input_ids=sequence, **images).logits[0, len(prompt.ids) - 1 : -1].double()


def distribution(module, sample, temperature=1.0, replay=True, allowed=None):
    """[T, head rows] log-probs, over each token's support or else over the `allowed` ids."""
    scores = logits(module, sample.prompt, sample.ids) / temperature
    mask = torch.zeros_like(scores, dtype=torch.bool)
    supports = sample.support.tolist() if replay and sample.support else [allowed or slice(None)] * len(scores)
    for position, support in enumerate(supports):
        mask[position, support] = True
    return scores.masked_fill(~mask, -torch.inf).log_softmax(1)


def logprobs(module, sample, temperature=1.0, replay=True, allowed=None):
    return distribution(module, sample, temperature, replay, allowed).gather(1, sample.ids[:, None])[:, 0]


def gradients(module):
    return {name: p.grad.clone() for name, p in module.named_parameters() if p.grad is not None}


def assert_same_gradients(actual, expected, tolerance=1e-4):
    scale = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    assert scale > 1e-4, "the reference has no gradient to compare with"
    for name in actual.keys() | expected.keys():
        ours, theirs = (side.get(name, torch.zeros(())).double() for side in (actual, expected))
        assert (ours - theirs).norm() <= tolerance * (theirs.norm() + 1e-2 * scale), name


def build(path, **sections):
    return truestep.build(sections | {"model": {"path": path, "device": "cpu"} | sections.get("model", {})})


def sample(parts, rows, samples=3, seed=0, **sampling):
    rows = [{"prompt": row} if isinstance(row, str) else row for row in rows]
    requests = [truestep.Request(prompt, samples, (seed, slot)) for slot, prompt in enumerate(parts.prompts(rows))]
    return parts.sampler.collect(parts.sampler.submit(requests, parts.recipe.rollout.model_copy(update=sampling)))


def flat(groups):
    return [member for group in groups for member in group]


def backward(parts, examples):
    """The engine's loss and raw gradients, which are then cleared."""
    loss, _ = parts.engine.forward_backward(examples, parts.algorithm.loss(examples))
    result = gradients(parts.model.module)
    parts.engine.discard_gradients()
    return loss, result
