"""An export's README.md. Whatever a user wrote stands in a code block, where neither Markdown nor HTML is obeyed."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from truestep.messages import plain
from truestep.models.loading import auto_class
from truestep.models.sizes import expert_count
from truestep.training.history import Example, History, public_name

_NF4 = "transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type='nf4')"
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FORMS = {
    "chat": "Prompts went through the chat template that is saved here with the tokenizer.",
    "templated": "Prompts had the chat template's marks already, and were not wrapped again.",
    "plain": "Prompts were plain text, with no chat template.",
    "document": "It was trained on whole documents, with no chat template. Give it the beginning of one.",
}
_PARTS = {
    "system": "The system message, for rows that had none",
    "prompt": "Each question was made from a row's columns by this template",
    "instruction": "This instruction followed each question",
    "template_kwargs": "The chat template's variables",
}


@dataclass(frozen=True)
class ModelCard:
    history: History
    architecture: Any  # the `transformers` config
    tokenizer: Any
    end_ids: list[int]
    trust_remote_code: bool
    adapter_base: str | None  # None: a whole model

    def write(self, folder: Path) -> None:
        blocks = [self._front_matter(), *self._training(), *self._prompting(), *self._usage()]
        (folder / "README.md").write_text(plain("\n\n".join(blocks)) + "\n", encoding="utf-8")
        self.history.write(folder)

    @property
    def _base(self) -> str:
        return public_name(self.adapter_base) if self.adapter_base else self.history.origin

    @property
    def _sees(self) -> bool:
        return "Image" in auto_class(self.architecture).__name__

    @property
    def _in_4_bits(self) -> str:
        if self._sees or expert_count(self.architecture):
            return "not quite as it was trained; for that model, use `truestep export --merge`"
        return "as it was trained"

    @property
    def _example(self) -> Example:
        is_chat = self.tokenizer.chat_template and self.history.prompting.get("chat_template", True)
        return self.history.example or Example(form="chat" if is_chat else "plain")

    @property
    def _keys(self) -> dict[str, Any]:
        """Those of the `data` section that reached the prompts."""
        return self.history.prompting if self._example.form in ("chat", "plain") else {}

    def _front_matter(self) -> str:
        algorithms = [stage["algorithm"] for stage in self.history.stages if "algorithm" in stage]
        facts = {
            "library_name": "peft" if self.adapter_base else "transformers",
            "pipeline_tag": "image-text-to-text" if self._sees else "text-generation",
            "tags": list(dict.fromkeys(["truestep", *algorithms])),
        }
        if _HUB_ID.fullmatch(self._base):  # the hub refuses any other
            facts |= {"base_model": self._base, "base_model_relation": "adapter" if self.adapter_base else "finetune"}
        return f"---\n{yaml.safe_dump(facts, sort_keys=False)}---"

    def _training(self) -> list[str]:
        kind, base = "A LoRA adapter for" if self.adapter_base else "A model trained from", _inline(self._base)
        stages = yaml.safe_dump(self.history.stages, sort_keys=False, allow_unicode=True, default_flow_style=None)
        revision = f" at revision {_inline(self.history.revision)}" if self.history.revision else ""
        return [
            f"# {kind} {base}",
            "## Training",
            f"Exported by truestep, after these stages from {_inline(self.history.origin)}{revision}:",
            _fenced(stages.rstrip(), "yaml"),
        ]

    def _prompting(self) -> list[str]:
        own = " It is not the base model's." if self._keys.get("chat_template") == "own" else ""
        blocks = ["## Prompting", _FORMS[self._example.form] + own]
        for key, label in _PARTS.items():
            if value := self._keys.get(key):
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                blocks += [f"{label}:", _fenced(text)]
        if names := [*["system"] * self._example.has_system, *self._example.variables]:
            blocks.append(f"Rows brought their own {', '.join(map(_inline, names))}. Fill in yours below.")
        if ends := [token for token in self.tokenizer.convert_ids_to_tokens(self.end_ids) if token]:
            own = " A loaded adapter has only its base's end tokens, so name them." if self.adapter_base else ""
            blocks.append(f"A completion ends with {' or '.join(map(_inline, ends))}.{own}")
        return blocks

    def _usage(self) -> list[str]:
        trust = ", trust_remote_code=True" if self.trust_remote_code else ""
        load = f"transformers.{auto_class(self.architecture).__name__}.from_pretrained"
        packed = ", quantization_config=in_4_bits" if self.history.quantize else ""
        loading = [f"model = {load}(path{trust})"]
        if self.adapter_base:
            loading = [
                "config = peft.PeftConfig.from_pretrained(path)",
                *[f"in_4_bits = {_NF4}  # {self._in_4_bits}"] * bool(self.history.quantize),
                f"base = {load}(config.base_model_name_or_path, revision=config.revision{trust}{packed})",
                "model = peft.PeftModel.from_pretrained(base, path)",
            ]
        lines = [
            "import peft\nimport transformers\n" if self.adapter_base else "import transformers\n",
            "path = '.'  # this folder, or its id on the hub",
            f"tokenizer = transformers.AutoTokenizer.from_pretrained(path{trust})",
            *loading,
            *self._encoding(),
            f"output = model.generate(**inputs, max_new_tokens=256, eos_token_id={self.end_ids or None})",
            "print(tokenizer.decode(output[0, inputs['input_ids'].shape[1] :], skip_special_tokens=True))",
        ]
        images = ["For images, use `transformers.AutoProcessor` in place of the tokenizer."] if self._sees else []
        return ["## Use", _fenced("\n".join(lines), "python"), *images]

    def _encoding(self) -> list[str]:
        """The lines that make `inputs`, as a run makes a prompt of a question."""
        example, instruction = self._example, self._keys.get("instruction", "")
        system = "YOUR SYSTEM MESSAGE" if example.has_system else self._keys.get("system")
        asked = "question" + (f" + {_after_a_gap(instruction)!r}" if instruction else "")
        lines = [f"question = {example.question!r}"]
        if example.form == "templated":
            asked = f"{example.start!r} + question" if example.start else asked
            return [*lines, f"inputs = tokenizer({asked}, add_special_tokens=False, return_tensors='pt')"]
        if example.form != "chat":
            opening = repr(f"{system}\n\n") + " + " if system else ""
            return [*lines, f"inputs = tokenizer({opening}{asked}, return_tensors='pt')"]
        lines.append("messages = [")
        for role, text in [("system", repr(system))] * bool(system) + [("user", asked)]:
            content = f"[{{'type': 'text', 'text': {text}}}]" if self._sees else text
            lines.append(f"    {{'role': {role!r}, 'content': {content}}},")
        variables = self._keys.get("template_kwargs", {}) | example.variables
        options = "add_generation_prompt=True, return_tensors='pt'" + (f", **{variables!r}" if variables else "")
        return [*lines, "]", f"inputs = tokenizer.apply_chat_template(messages, {options})"]


def _after_a_gap(instruction: str) -> str:
    return f"\n\n{instruction}" if instruction[:1].strip() else instruction


def _ticks(text: str, least: int) -> str:
    """More than stand in a row anywhere in `text`."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _fenced(text: str, language: str = "text") -> str:
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"


def _inline(text: str) -> str:
    text = " ".join(text.split())
    return f"{_ticks(text, 1)} {text} {_ticks(text, 1)}" if "`" in text else f"`{text}`"
