"""What every sampler must do. A subclass gives the fixture `parts`: a tiny llama's at `PATH`, built for truncation."""

import naive
import pytest
import tiny
import torch
import transformers

import truestep

ROLLOUT = {"max_new_tokens": 6, "top_k": 20}
TOKENS = list(range(262))


def save_model(folder, seed=0):
    """Its head has padding rows, which are as likely as any."""
    sizes = {"hidden_size": 64, "head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    return tiny.save_model(folder, vocab_size=320, seed=seed, **sizes)


def expected_support(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    scores = transformers.MinPLogitsWarper(min_p)(None, logits[:, TOKENS] / temperature)
    scores = transformers.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    scores = transformers.TopPLogitsWarper(top_p)(None, scores) if top_p < 1 else scores
    return [row.isfinite().nonzero()[:, 0].tolist() for row in scores]


def ids_of(groups):
    return [tuple(rollout.ids.tolist()) for rollout in naive.flat(groups)]


class SamplerContract:
    @pytest.mark.parametrize(
        "sampling",
        [
            {"top_k": 20, "temperature": 0.7},
            {"top_k": 0, "top_p": 0.8},
            {"top_k": 0, "min_p": 0.2, "temperature": 1.5},
            {"top_k": 5000},
        ],
    )
    def test_supports_and_logprobs_are_those_of_the_stated_distribution(self, parts, sampling):
        module = naive.load(parts.recipe.model.path)
        for rollout in naive.flat(naive.sample(parts, ["hi", "a longer prompt"], **sampling)):
            logits = naive.logits(module, rollout.prompt, rollout.ids)
            assert list(map(sorted, rollout.support.tolist())) == expected_support(logits, **sampling)
            expected = naive.logprobs(module, rollout, sampling.get("temperature", 1))
            assert torch.allclose(rollout.logprobs, expected, atol=1e-4)

    def test_without_truncation_there_is_no_support_and_padding_rows_are_banned(self, parts):
        module = naive.load(parts.recipe.model.path)
        for rollout in naive.flat(naive.sample(parts, ["hi"], top_k=0, temperature=0.8)):
            assert rollout.support is None
            assert torch.allclose(rollout.logprobs, naive.logprobs(module, rollout, 0.8, allowed=TOKENS), atol=1e-4)

    def test_greedy_decoding_takes_the_likeliest_token(self, parts):
        (rollout,) = naive.sample(parts, ["hi"], 1, temperature=0)[0]
        logits = naive.logits(naive.load(parts.recipe.model.path), rollout.prompt, rollout.ids)
        assert rollout.ids.tolist() == logits[:, TOKENS].argmax(1).tolist()
        assert rollout.support.tolist() == rollout.ids[:, None].tolist()

    def test_tickets_give_their_own_groups_in_order(self, parts):
        one, other = parts.prompts([{"prompt": "hi"}, {"prompt": "ho"}])
        requests = [truestep.Request(one, 11, (0,)), truestep.Request(other, 1, (0,)), truestep.Request(one, 2, (5,))]
        tickets = [parts.sampler.submit(some, parts.recipe.rollout) for some in (requests, requests[1:2], [])]
        nothing, single, groups = map(parts.sampler.collect, reversed(tickets))
        assert [[r.prompt for r in group] for group in groups] == [[one] * 11, [other], [one] * 2]
        assert (nothing, ids_of(single)) == ([], ids_of(groups[1:2]))
        with pytest.raises(ValueError, match="at least one sample"):
            parts.sampler.submit([truestep.Request(one, 0, (0,))], parts.recipe.rollout)

    def test_a_sample_depends_on_its_seed_and_index_alone(self, parts):
        (prompt,) = parts.prompts([{"prompt": "hi"}])
        requests = [truestep.Request(prompt, 10, seed) for seed in [(1,), (2,), (1, 0)]] + [
            truestep.Request(prompt, 3, (1,))
        ]
        drawn = ids_of(parts.sampler.collect(parts.sampler.submit(requests, parts.recipe.rollout)))
        whole = [ids for ids in drawn[:30] if len(ids) == 6]  # those that end at once may be equal by chance
        assert len(set(whole)) == len(whole) > 20
        assert drawn[30:] == drawn[:3]

    def test_a_completion_keeps_what_stopped_it(self, parts):
        whole = naive.sample(parts, ["hi"], 8)[0]
        index, word = next(
            (i, text)
            for i, r in enumerate(whole)
            if len(set(r.ids.tolist())) == 6 and (text := parts.tokenizer.decode(r.ids[2])).isascii() and text.isalnum()
        )
        ids = whole[index].ids.tolist()
        assert whole[index].finish_reason == "length"
        for stop in ({"stop_ids": [ids[2]]}, {"stop": ["never", word]}, {"stop_ids": [ids[2]], "max_new_tokens": 3}):
            rollout = naive.sample(parts, ["hi"], 8, **stop)[0][index]
            assert (rollout.ids.tolist(), rollout.finish_reason) == (ids[:3], "stop")
            assert len(rollout.logprobs) == len(rollout.support.sizes) == 3

    def test_new_weights_take_effect_on_a_long_prompt_that_was_seen_before(self, parts, tmp_path):
        original, prompt = parts.recipe.model.path, "many words " * 30
        naive.sample(parts, [prompt], 1)
        for version, path in ((7, save_model(tmp_path, seed=1)), (8, original)):
            module = naive.load(path)
            parts.sampler.load_weights(((name, p.detach()) for name, p in module.named_parameters()), version)
            (rollout,) = naive.sample(parts, [prompt], 1)[0]
            assert rollout.weight_version == version
            assert torch.allclose(rollout.logprobs, naive.logprobs(module, rollout), atol=1e-4)
