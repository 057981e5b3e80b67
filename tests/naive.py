"""The independent reference: a model's own forward, one sequence at a time, with full logits and a masked softmax."""

import contextlib
from dataclasses import replace
from functools import partial

import torch
import transformers

import truestep
from truestep.records import Routes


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


@contextlib.contextmanager
def seen_by_experts(module):
    """Yields a list that gets, from each layer's call of its experts, the chosen ones [tokens, K]."""
    seen = []

    def note(_experts, args, kwargs):
        seen.append(next(x for x in (*args, *kwargs.values()) if not x.is_floating_point()))

    with contextlib.ExitStack() as hooks:
        for name, part in module.named_modules():
            if name.endswith(".experts"):
                hooks.enter_context(part.register_forward_pre_hook(note, with_kwargs=True))
        yield seen


def routers(module):
    return [part for name, part in module.named_modules() if name.endswith("mlp.gate")]


@contextlib.contextmanager
def routed(module, choose):
    """Each router takes `choose(its place, its logits, its own choice)`, weighed by its family's formula."""

    def reroute(place, router, _inputs, output):
        scores, kind = output[0], module.config.model_type
        taken = choose(place, scores, output[2])
        weights = (scores.sigmoid() if kind == "deepseek_v3" else scores.softmax(1)).gather(1, taken)
        if getattr(router, "norm_topk_prob", True):
            weights = weights / weights.sum(1, keepdim=True)
        return scores, weights * getattr(router, "routed_scaling_factor", 1), taken

    with contextlib.ExitStack() as hooks:
        for place, router in enumerate(routers(module)):
            hooks.enter_context(router.register_forward_hook(partial(reroute, place)))
        yield


def along(module, routes):
    """For a whole sequence, whose last token has no route."""
    return routed(module, lambda place, _, own: torch.cat([routes.whole()[:, place].long(), own[-1:]]))


def with_random_routes(rollouts, experts, seed=0):
    """A prompt's samples agree on its routes, but for the third, from its second token on."""
    generator, of_prompts, result = torch.Generator().manual_seed(seed), {}, []
    for index, rollout in enumerate(rollouts):
        tokens, layers, k = rollout.routes.whole().shape
        drawn = torch.rand(tokens, layers, experts, generator=generator).topk(k).indices.to(torch.uint8)
        shared = 1 if index % 3 == 2 else len(rollout.prompt.ids)
        drawn[:shared] = of_prompts.setdefault(rollout.prompt, drawn)[:shared]
        result.append(replace(rollout, routes=Routes(drawn)))
    return result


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
