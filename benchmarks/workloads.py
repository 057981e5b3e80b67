"""The work that `speed.py` gives both trainers, and the arithmetic that it needs."""

import hashlib
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LR = 1e-6
REPLY_TOKENS = 16


@dataclass(frozen=True)
class Workload:
    prompts: int
    samples: int
    new_tokens: int  # in each turn
    top_k: int = 0
    top_p: float = 1.0
    prompt_tokens: int | None = None  # None: a question as it is
    distills: bool = False  # by the reverse KL over the whole vocabulary, which is TRL's default
    system_tokens: int = 0
    turns: int = 1


WORKLOADS = {
    "grpo": Workload(4, 8, 128, top_k=64, top_p=0.95),
    "long": Workload(2, 8, 64, top_k=64, top_p=0.95, prompt_tokens=1024),
    "agent": Workload(4, 8, 16, top_k=64, top_p=0.95, system_tokens=600, turns=4),
    "distill": Workload(16, 1, 128, distills=True),
    "gpu": Workload(16, 8, 256, top_k=64, top_p=0.95, prompt_tokens=256),
    "gpu-distill": Workload(128, 1, 256, prompt_tokens=256, distills=True),
    "smoke": Workload(2, 2, 4, top_k=64, top_p=0.95, prompt_tokens=32),
}

_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SHAPES = {  # family, those keys, the size of a head, and whether the head is tied
    "qwen2.5-0.5b": ("qwen2", (24, 896, 4864, 14, 2), 64, True),
    "qwen3-1.7b": ("qwen3", (28, 2048, 6144, 16, 8), 128, True),
    "qwen3-8b": ("qwen3", (36, 4096, 12288, 32, 8), 128, False),
}
LORA_RANKS = {"qwen3-8b": 32}


def save_shape(name: str, folder: Path, seed: int, device: str, layers: int | None) -> str:
    import torch

    from truestep.selftest.models import save_text_model

    family, sizes, head_dim, tied = SHAPES[name]
    config = dict(zip(_KEYS, sizes, strict=True)) | ({"num_hidden_layers": layers} if layers else {})
    with torch.device(device):
        return save_text_model(
            folder, family, seed, vocab_size=151_936, head_dim=head_dim, tie_word_embeddings=tied, **config
        )


def distinct_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs between any two different completions in practice, so that no group can be skipped."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]


def reply(turn: str) -> str:
    """Digits, since each is one token for SmolLM2, Qwen and the shapes.

    Args:
        turn: the model's last. TRL refuses a tool without this entry.
    """
    return str(int(hashlib.sha256(turn.encode()).hexdigest(), 16))[-REPLY_TOKENS:]


def respond(messages: list[dict[str, str]], **_: Any) -> str:
    return reply(messages[-1]["content"])


def read_rows(data: Path, work: Workload, count: int, model: str) -> list[dict[str, Any]]:
    from transformers import AutoTokenizer

    lines = _random_problems(50 * count) if str(data) == "random" else data.read_text().splitlines()
    problems = list(map(json.loads, lines))
    questions = [problem["question"] for problem in problems[:count]]
    solved = [f"{problem['question']}\n{problem['answer']}\n\n" for problem in problems[count:]]
    tokenizer = AutoTokenizer.from_pretrained(model)
    if work.prompt_tokens:
        # Each question gets examples of its own, so that prompts have no more than the template in common.
        questions = [
            _after_examples(question, "".join(solved[index::count][:40]), work.prompt_tokens, tokenizer)
            for index, question in enumerate(questions)
        ]
    examples = _cut("".join(solved[-40:]), work.system_tokens, tokenizer)
    system = [{"role": "system", "content": examples}] if examples else []
    return [{"prompt": system + _as_messages(question)} for question in questions]


def given_tokens(work: Workload, metrics: dict[str, float]) -> tuple[float, float]:
    """Those that are not sampled: of the prompts, with the system prompt once, and of the environment."""
    return metrics["prompt_tokens"] - (work.prompts - 1) * work.system_tokens, metrics.get("environment_tokens", 0)


def needed_flops(
    work: Workload, given: float, completion_tokens: float, model: str, teacher: str, lora: bool
) -> tuple[float, float]:
    """Of a step's weight matrices alone, and of its update's: each given token once, and no head for a support."""
    body, head = _parameters(model)
    tokens, products = given + completion_tokens, 2 if lora else 3  # a frozen weight gets no gradient
    others, update = body * tokens + head * completion_tokens, products * body * tokens
    if work.distills:
        its_body, its_head = _parameters(teacher)
        others += its_body * tokens + its_head * completion_tokens
        update += products * head * completion_tokens
    return 2 * (others + update), 2 * update


def decoding_bytes(prompt_tokens: float, later_tokens: float, model: str, itemsize: int) -> float:
    """What the mean decoding step must read: the weights, each prompt's cache once, and half of the later tokens'."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(model)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * head_dim
    return itemsize * (sum(_parameters(model)) + per_token * (prompt_tokens + later_tokens / 2))


def _random_problems(count: int) -> list[str]:
    chance = random.Random(0)
    texts = ("".join(chance.choices("cdefghijklmnopqrstuvwxyz ", k=120)) for _ in range(count))
    return [json.dumps({"question": text[:8], "answer": text[8:]}) for text in texts]


def _as_messages(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def _after_examples(question: str, examples: str, tokens: int, tokenizer: Any) -> str:
    question = f"\n\n{question}"
    bare = tokenizer.apply_chat_template(_as_messages(question), add_generation_prompt=True, return_dict=False)
    return _cut(examples, max(0, tokens - len(bare)), tokenizer) + question


def _cut(text: str, tokens: int, tokenizer: Any) -> str:
    return tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[:tokens])


def _parameters(path: str) -> tuple[int, int]:
    """In the decoder's linear layers, and in the head."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path))
    head = model.get_output_embeddings().weight.numel()
    return sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear)) - head, head
