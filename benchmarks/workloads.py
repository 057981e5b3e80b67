"""The work that `speed.py` gives both trainers, and the arithmetic that it needs."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LR = 1e-6


@dataclass(frozen=True)
class Workload:
    prompts: int
    samples: int
    new_tokens: int
    top_k: int = 0
    top_p: float = 1.0
    prompt_tokens: int | None = None  # None: a question as it is
    distills: bool = False  # by the reverse KL over the whole vocabulary, which is TRL's default


WORKLOADS = {
    "grpo": Workload(4, 8, 128, top_k=64, top_p=0.95),
    "long": Workload(2, 8, 64, top_k=64, top_p=0.95, prompt_tokens=1024),
    "distill": Workload(16, 1, 128, distills=True),
}


def distinct_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs between any two different completions in practice, so that no group can be skipped."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]


def read_rows(data: Path, work: Workload, count: int, model: str) -> list[dict[str, Any]]:
    problems = [json.loads(line) for line in data.read_text().splitlines()]
    questions = [problem["question"] for problem in problems[:count]]
    if work.prompt_tokens:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(model)
        solved = [f"{problem['question']}\n{problem['answer']}\n\n" for problem in problems[count:]]
        # Each question gets examples of its own, so that prompts have no more than the template in common.
        questions = [
            _after_examples(question, "".join(solved[index::count][:40]), work.prompt_tokens, tokenizer)
            for index, question in enumerate(questions)
        ]
    return [{"prompt": _as_messages(question)} for question in questions]


def needed_flops(work: Workload, prompt_tokens: int, completion_tokens: int, model: str, teacher: str) -> float:
    """Of one step's weight matrices alone: each prompt once, nothing recomputed, and no head for a support."""
    body, head = _parameters(model)
    tokens = prompt_tokens + completion_tokens
    sampling, training = body * tokens + head * completion_tokens, 3 * body * tokens
    if not work.distills:
        return 2 * (sampling + training)
    its_body, its_head = _parameters(teacher)
    return 2 * (sampling + training + its_body * tokens + (3 * head + its_head) * completion_tokens)


def _as_messages(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def _after_examples(question: str, examples: str, tokens: int, tokenizer: Any) -> str:
    question = f"\n\n{question}"
    bare = tokenizer.apply_chat_template(_as_messages(question), add_generation_prompt=True, return_dict=False)
    return tokenizer.decode(tokenizer.encode(examples, add_special_tokens=False)[: tokens - len(bare)]) + question


def _parameters(path: str) -> tuple[int, int]:
    """In the decoder's linear layers, and in the head."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path))
    head = model.get_output_embeddings().weight.numel()
    return sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear)) - head, head
