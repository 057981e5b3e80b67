"""Tiny models with real chat templates, and a way to put words in their mouths."""

from importlib import metadata
from types import SimpleNamespace

import naive
import playground
import torch
import toy
from tiny import make_tokenizer, save_model
from transformers import GenerationConfig

from truestep.models.decoding.distribution import Draws
from truestep.samplers import batch

CALL = '{"name": "add", "arguments": {"a": 1, "b": 2}}'
_QWEN = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
_LLAMA = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>", "<|python_tag|>"]
_HARMONY = ["<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|call|>", "<|return|>", "<|constrain|>"]
_GEMMA4 = ["<|turn>", "<turn|>", "<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", "<|tool_response>"]
_GEMMA4 += ["<tool_response|>", '<|"|>', "<|channel>", "<channel|>", "<|think|>"]
_COHERE_END = "<|END_OF_TURN_TOKEN|>"
_XML_CALL = "<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n</function>"


def _family(specials, end, call, answer="3", end_of_call=None):
    return SimpleNamespace(specials=specials, end=end, call=call + (end_of_call or end), answer=answer + end)


FAMILIES = {  # by template: its control tokens, and how its models write a call of `add` and an answer
    "qwen2_5": _family(_QWEN[:2], "<|im_end|>", f"<tool_call>\n{CALL}\n</tool_call>"),
    "qwen3": _family(_QWEN, "<|im_end|>", f"<tool_call>\n{CALL}\n</tool_call>"),
    "qwen3_coder": _family(_QWEN, "<|im_end|>", f"<tool_call>\n{_XML_CALL}\n</tool_call>"),
    "llama3_1": _family(_LLAMA, "<|eot_id|>", CALL.replace("arguments", "parameters")),
    "llama3_2": _family(_LLAMA, "<|eot_id|>", CALL.replace("arguments", "parameters")),
    "gptoss": _family(
        _HARMONY,
        "<|return|>",
        ' to=functions.add<|channel|>commentary json<|message|>{"a": 1, "b": 2}',
        "<|channel|>final<|message|>3",
        "<|call|>",
    ),
    "gemma3": _family(["<start_of_turn>", "<end_of_turn>"], "<end_of_turn>", "add(a=1, b=2)"),
    "gemma": _family(["<start_of_turn>", "<end_of_turn>"], "<end_of_turn>", "add(a=1, b=2)"),
    "gemma4": _family(_GEMMA4, "<turn|>", "<|tool_call>call:add{a:1,b:2}<tool_call|>", "3", "<|tool_response>"),
    "glm4moe": _family(
        [*_QWEN, "<|user|>", "<|assistant|>", "<|observation|>"], "<|user|>", "<tool_call>add</tool_call>"
    ),
    "cohere2": _family(["<|END_RESPONSE|>", _COHERE_END], _COHERE_END, "add(1, 2)<|END_RESPONSE|>"),
    "smollm2": _family([], "<|im_end|>", "add(a=1, b=2)"),
}
FAMILIES["gemma4_v10"] = FAMILIES["gemma4"]  # the larger models', whose prompt ends in an empty thought
ROWS = [{"question": "Add 1 and 2.", "answer": "3"}, {"question": "And 2 and 1?", "answer": "3"}]


def real_template(name):
    """The model's own, unpatched, as TRL's package has it."""
    return metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def save_agent(folder, name, response_template=None):
    family = FAMILIES[name]
    tokenizer = make_tokenizer(real_template(name), extra_specials=family.specials)
    tokenizer.eos_token = family.end
    if response_template:
        tokenizer.response_template = response_template
    path = save_model(folder, tokenizer=tokenizer, max_position_embeddings=8192)
    if name == "glm4moe":  # as its own files do
        GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids(["<|user|>", "<|observation|>"])).save_pretrained(
            path
        )
    return path


def dictate(monkeypatch, tokenizer, say):
    """The built-in sampler computes as ever, but draws `say(step, row, episode, turn)`, or that turn of a list."""
    rows = []

    def uniforms(seqs, tokens):
        rows[:] = seqs
        return torch.zeros(tokens, len(seqs))

    def draw(logits, *_):
        draws = []
        for seq, logprobs in zip(rows, logits.log_softmax(1), strict=True):
            _, step, _, *place = seq.request.seed
            text = say(step, *place) if callable(say) else say[min(place[-1], len(say) - 1)]
            ids = tokenizer.encode(text, add_special_tokens=False) if isinstance(text, str) else text
            token = torch.tensor(ids[len(seq.ids) : len(seq.ids) + 1])
            nothing = torch.zeros(0, dtype=torch.int32).numpy()
            draws.append(Draws(token.numpy(), logprobs[token].numpy(), torch.zeros_like(token).numpy(), nothing))
        return draws

    monkeypatch.setattr(batch, "_uniforms", uniforms)
    monkeypatch.setattr(batch, "draw", draw)


DICTATED = {"max_new_tokens": 160, "top_k": 0, "top_p": 1.0, "samples_per_prompt": 2}


def train(path, output, environment, rewards=(playground.low_ids,), rows=ROWS, rollout=None, **sections):
    """For dictated turns."""
    sections = {"steps": 1, "data": {"shuffle": False, "max_prompt_tokens": 4096}} | sections
    return toy.train(
        path, output, rewards, rows, environment=environment, rollout=DICTATED | (rollout or {}), **sections
    )


def assert_logprobs_are_the_models(module, lines, temperature=1.0):
    """Each trained token's, by the model's own forward on all that stands before it in its line."""
    assert lines
    for line in lines:
        supports = [
            support or [token] for support, token in zip(line.get("supports", ()), line["completion_ids"], strict=False)
        ]
        expected = naive.logprobs(module, toy.as_sample(line | {"supports": supports}), temperature)
        assert [logprob is not None for logprob in line["logprobs"]] == list(map(bool, line["trained"]))
        found = torch.tensor([logprob for logprob in line["logprobs"] if logprob is not None], dtype=torch.float64)
        assert (found - expected[torch.tensor(line["trained"]).bool()]).abs().mean() < 2e-5
