"""The token with which a chat template ends a reply, which a base model's own files do not list as an end."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import transformers

from truestep.models.config import ModelConfig, PretrainedConfig
from truestep.models.hub import local_copy
from truestep.models.language_model import LanguageModel
from truestep.models.loading import as_trained
from truestep.models.lora import adapted_names, saved_modules
from truestep.models.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_MARK = "\ue000"  # a private-use character, which no template gives a meaning
# Between two rows of the head, as a share of the median row's length. The nearest to <|im_end|> is at 0.015 in
# SmolLM2-135M, and at 0.145 after its instruction tuning.
_TWIN_DISTANCE = 0.05
_ROWS_AT_ONCE = 4096


def listed_vocabulary(module: Any, tokenizer: Any, source: PretrainedConfig) -> Vocabulary:
    """Gives `module`, which may have been built without weights, the generation config of `source`."""
    with suppress(OSError):
        module.generation_config = transformers.GenerationConfig.from_pretrained(local_copy(source))
    return Vocabulary.of(module, tokenizer)


def with_end_of_replies(
    vocabulary: Vocabulary, tokenizer: Any, variables: Mapping[str, Any], is_taught: bool
) -> Vocabulary:
    """Says so, if that is one more."""
    end = unlisted_end(tokenizer, variables, vocabulary, is_taught)
    if end is None:
        return vocabulary
    logger.info(
        f"The chat template ends a reply with {tokenizer.convert_ids_to_tokens(end)}, which the model does not list as "
        "an end token. It ends a completion in this run, and in its exports."
    )
    return replace(vocabulary, end_ids=(*vocabulary.end_ids, end))


def unlisted_end(tokenizer: Any, variables: Mapping[str, Any], listed: Vocabulary, is_taught: bool) -> int | None:
    """The token right after a reply, unless it is an end already. `variables` are the template's.

    Where a listed end follows it, as in `</answer><|eos|>`, it is an end only if replies are being taught to end there.
    """
    between, last = (tokenizer.encode(text, add_special_tokens=False) for text in _after_replies(tokenizer, variables))
    end = next((token for token in last if tokenizer.decode([token]).strip()), None)
    if end is None or end in listed.end_ids or end >= listed.size or end not in tokenizer.get_added_vocab().values():
        return None
    return end if is_taught or set(between).isdisjoint(listed.end_ids) else None


def check_end_can_be_learnt(end: int, model: LanguageModel, config: ModelConfig) -> None:
    """Tokens that pretraining never met have nearly one row of the head, so no hidden state tells them apart."""
    rows = model.module.get_output_embeddings().weight.detach()[: model.vocabulary.size]
    sizes = [(part.float().norm(dim=1), (part.float() - rows[end]).norm(dim=1)) for part in rows.split(_ROWS_AT_ONCE)]
    lengths, distances = (torch.cat(parts) for parts in zip(*sizes, strict=True))
    if (twins := int((distances < _TWIN_DISTANCE * lengths.median()).sum()) - 1) < 1:
        return
    module = as_trained(model, config)
    head = next(name for name, part in module.named_modules() if part is module.get_output_embeddings())
    if head not in (names := adapted_names(module)) and head not in saved_modules(module):
        logger.warning(
            f"Replies end with {model.tokenizer.convert_ids_to_tokens(end)}, which this model seems never to have been "
            f"trained on: its row of the output head is nearly that of {twins} other token(s). This adapter leaves the "
            f"head as it is, so the model may not learn to stop. Set model.lora.targets=[{', '.join([*names, head])}], "
            "or train without LoRA."
        )


def _after_replies(tokenizer: Any, variables: Mapping[str, Any]) -> tuple[str, str]:
    """What the template writes between a reply and the next question, and after the last reply."""
    for content in (_MARK, [{"type": "text", "text": _MARK}]):  # a vision model's may take only parts
        messages = [{"role": role, "content": content} for role in ("user", "assistant") * 2]
        with suppress(Exception):  # there may be no template, and one is a program that may raise anything
            *_, between, _, last = tokenizer.apply_chat_template(messages, tokenize=False, **variables).split(_MARK)
            return between, last
    return "", ""
