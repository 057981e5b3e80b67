"""A reward model: one logit of a sequence classifier, in the training process and on its device."""

import re
from collections.abc import Generator, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from truestep.data.control_tokens import CUT, ControlTokens
from truestep.data.messages import text_of
from truestep.data.prompt_template import as_json
from truestep.errors import UserError
from truestep.messages import summary
from truestep.models.config import PretrainedConfig
from truestep.models.hub import local_copy
from truestep.models.loading import without_progress_bars
from truestep.models.sizes import context_length
from truestep.records import Message
from truestep.rewards.config import RewardModelConfig
from truestep.rewards.records import Sample
from truestep.rewards.results import Answer, Failure, Outcome
from truestep.system.devices import device_limits, fetch, pick_device, pick_dtype, send

_AUTO = transformers.AutoModelForSequenceClassification
_Inputs = dict[str, list[int]]  # of one text, as a tokenizer names them


class Classifier:
    def __init__(self, config: RewardModelConfig, key: str) -> None:
        self._config, self._key = config, key
        self._device = pick_device(config.device, f"{key}.device")
        folder, trust = local_copy(config.pretrained), {"trust_remote_code": config.trust_remote_code}
        try:
            architecture = transformers.AutoConfig.from_pretrained(folder, **trust)
            self._tokenizer = tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, truncation_side="left", **trust
            )
        except Exception as error:  # from JSON, the tokenizers library and a model's own code
            raise self._refusal(f"cannot be loaded ({summary(error)})") from error
        if any(re.search("CausalLM|MaskedLM|LMHead|Generation", name) for name in architecture.architectures or ()):
            raise self._refusal("is a language model, which only a server can make a judge of")
        if len(tokenizer) <= len(tokenizer.get_added_vocab()):  # what is built when the files are missing
            raise self._refusal("has no tokenizer")
        if Path(config.model).is_dir() and not any(Path(config.model).glob("*.safetensors")):
            raise self._refusal("holds no .safetensors file")
        self._labels = [str(name) for _, name in sorted(architecture.id2label.items())]
        self._label = self._find_label()
        self._limit = int(min(tokenizer.model_max_length, context_length(architecture) or 2**31))
        self._is_chat = bool(tokenizer.chat_template) and config.reads == "conversation"
        self._control_tokens = ControlTokens(tokenizer, only_special=True)

    def describe(self) -> str:
        config = self._config
        form = {"conversation": "prompt and completion, joined", "pair": "prompt and completion, as a pair"}
        reads = "the conversation in its chat template" if self._is_chat else form.get(config.reads, "the completion")
        label = f" for {self._labels[self._label]}" if len(self._labels) > 1 else ""
        longer = "loses its beginning" if config.truncate else "is unscored"
        return f"the logit{label} of {config.model}, on {reads}. A text over {self._limit:,} tokens {longer}"

    def score(self, samples: Sequence[Sample]) -> Generator[tuple[int, Outcome], None, None]:
        inputs = {}
        for index, sample in enumerate(samples):
            if isinstance(encoded := self._encode(sample), Failure):
                yield index, encoded
            else:
                inputs[index] = encoded
        batches = list(self._batches(inputs))
        logits = fetch([self._forward([inputs[index] for index in batch]) for batch in batches])
        for batch, its in zip(batches, logits, strict=True):
            yield from ((index, Answer([logit], [{}], [])) for index, logit in zip(batch, its.tolist(), strict=True))

    def _find_label(self) -> int:
        label, labels = self._config.label, self._labels
        if label is None and len(labels) == 1:
            return 0
        if named := [index for index, name in enumerate(labels) if name.lower() == str(label).lower()]:
            return named[0]
        if re.fullmatch(r"-?[0-9]+", str(label)) and -len(labels) <= (number := int(label or 0)) < len(labels):
            return number % len(labels)
        listed = ", ".join(labels[:20]) + (", ..." if len(labels) > 20 else "")
        raise UserError(
            f"{self._key}.label: {self._config.model} has the labels {listed}"
            f"{'' if label is None else f', and no {label}'}. Name the one whose logit is the reward."
        )

    def _encode(self, sample: Sample) -> _Inputs | Failure:
        truncates = self._config.truncate
        if self._is_chat:
            try:
                ids = self._in_template([*sample.prompt_messages, *sample.completion_messages])
            except Exception as error:  # a template is a program that may raise anything
                return Failure(
                    "misuse", f"has a chat template that raised {summary(error)}. Change the rows, or its `reads`"
                )
            inputs = {"input_ids": ids[-self._limit :] if truncates else ids}
        else:
            cut = {"truncation": True, "max_length": self._limit} if truncates else {}
            inputs = dict(self._tokenizer(*self._as_texts(sample), split_special_tokens=True, verbose=False, **cut))
            inputs["input_ids"] = inputs["input_ids"] or [self._tokenizer.eos_token_id or 0]
        if (length := len(inputs["input_ids"])) > self._limit:
            return Failure("too long", f"would read {length:,} tokens, and takes {self._limit:,}")
        return inputs | {"attention_mask": [1] * length}

    def _in_template(self, messages: list[Message]) -> list[int]:
        """The template writes the special tokens. One that a message spells stays text, so no turn can be forged."""
        as_text = self._control_tokens.as_text([one | {"content": _text(one)} for one in messages])
        pieces = self._tokenizer.apply_chat_template(as_text, tokenize=False).split(CUT)
        return [
            token
            for ids in self._tokenizer(pieces, add_special_tokens=False, verbose=False)["input_ids"]
            for token in ids
        ]

    def _as_texts(self, sample: Sample) -> list[str]:
        prompt, completion = (
            "\n\n".join(map(_with_calls, x)) for x in (sample.prompt_messages, sample.completion_messages)
        )
        is_continued = isinstance(sample.row.prompt, str) and not sample.episode
        joined = prompt + completion if is_continued else f"{prompt}\n\n{completion}"
        return {"conversation": [joined], "completion": [completion], "pair": [prompt, completion]}[self._config.reads]

    def _batches(self, inputs: dict[int, _Inputs]) -> Iterator[list[int]]:
        """Of like lengths, each within the device's token budget once it is padded."""
        left = sorted(inputs, key=lambda index: -len(inputs[index]["input_ids"]))
        while left:
            rows = max(1, device_limits(self._device).tokens_per_pass // len(inputs[left[0]]["input_ids"]))
            yield left[:rows]
            left = left[rows:]

    @torch.no_grad()
    def _forward(self, batch: list[_Inputs]) -> torch.Tensor:
        """A decoder scores the last token that is not padding. If it has no pad id, it gets one that no text has."""
        module, config = self._module, self._module.config.get_text_config()
        own = config.pad_token_id
        used = {token for one in batch for token in one["input_ids"]}
        padding = own if own is not None and own >= 0 else next(i for i in range(len(used) + 1) if i not in used)
        tensors = {
            name: pad_sequence(
                [torch.tensor(one[name], dtype=torch.long) for one in batch],
                True,
                padding if name == "input_ids" else 0,
            )
            for name in batch[0]
        }
        config.pad_token_id = padding
        try:
            return module(**{name: send(x, self._device) for name, x in tensors.items()}).logits[:, self._label].float()
        finally:
            config.pad_token_id = own

    @cached_property
    def _module(self) -> Any:
        config = self._config
        options = {"dtype": pick_dtype(config.dtype, self._device), "trust_remote_code": config.trust_remote_code}
        folder = local_copy(config.pretrained, weights=True)
        try:
            with without_progress_bars():
                module, report = _AUTO.from_pretrained(
                    folder, use_safetensors=True, output_loading_info=True, **options
                )
        except Exception as error:
            raise self._refusal(f"cannot be loaded ({summary(error)})") from error
        if missing := sorted(report["missing_keys"]):
            raise self._refusal(f"has no weights for {missing[0]}, which would be random")
        module.config.get_text_config().use_cache = False
        return module.to(self._device).eval().requires_grad_(False)

    def _refusal(self, what: str) -> UserError:
        remedy = "Give a trained sequence classifier with its tokenizer, as a hub id or a folder."
        return UserError(f"{self._key}.model: {self._config.model} {what}. {remedy}")


def classifier_without_weights(config: PretrainedConfig) -> Any:
    trust = {"trust_remote_code": config.trust_remote_code}
    try:
        with torch.device("meta"):
            return _AUTO.from_config(transformers.AutoConfig.from_pretrained(local_copy(config), **trust), **trust)
    except (OSError, ValueError) as error:
        raise UserError(f"rewards: {config.path} is no sequence classifier ({summary(error)}). Give one.") from error


def _text(message: Message) -> str:
    return text_of(message).encode(errors="replace").decode() if message.get("content") else ""


def _with_calls(message: Message) -> str:
    calls = [as_json(call.get("function", call)) for call in message.get("tool_calls") or ()]
    return "\n".join(filter(None, [_text(message), *calls])).encode(errors="replace").decode()
