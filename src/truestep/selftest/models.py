"""Models with random weights and a byte-level tokenizer, saved as Hugging Face folders. They need no download."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from truestep.models.loading import save_model

SPECIALS = ["<|pad|>", "<|im_end|>", "<|im_start|>", "<|bos|>", "<|endoftext|>"]
_PAD, _EOS, _, _BOS, _UNKNOWN = range(5)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_IMAGE_IDS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_WITH_IMAGES = (
    "{% if m['content'] is string %}{{ m['content'] }}{% else %}{% for part in m['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}"
)


def make_tokenizer(
    chat_template: str | None = CHATML,
    adds_bos: bool = False,
    eos: int = _EOS,
    pad: int = _PAD,
    extra_specials: Sequence[str] = (),
    filler: int = 0,
) -> Any:
    """Ids: the special tokens, 256 bytes, `ab` (the one merge), then `filler` words that no text encodes to."""
    specials = [*SPECIALS, *extra_specials]
    tokens = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", *(f"w{i}" for i in range(filler))]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(specials)
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", _BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token=SPECIALS[_BOS],
        eos_token=SPECIALS[eos],
        pad_token=SPECIALS[pad],
        unk_token=SPECIALS[_UNKNOWN],
        chat_template=chat_template,
    )


def save_text_model(folder: Path, family: str, seed: int = 0, **config: Any) -> str:
    """`config` has the keys of the family's `config.json`, with `vocab_size`."""
    tokenizer = make_tokenizer(filler=config["vocab_size"] - len(make_tokenizer()))
    architecture = transformers.AutoConfig.for_model(family, **_with_special_ids(config))
    return _save(folder, transformers.AutoModelForCausalLM, architecture, tokenizer, seed)


def save_vision_model(folder: Path, **text: Any) -> str:
    """A Qwen3-VL with a small tower, in which an image is up to 16 tokens. `text` is its decoder's config."""
    template, specials = CHATML.replace("{{ m['content'] }}", _WITH_IMAGES), list(_IMAGE_IDS.values())
    filler = text["vocab_size"] - len(make_tokenizer(extra_specials=specials))
    tokenizer = make_tokenizer(template, extra_specials=specials, filler=filler)
    eighth = text["head_dim"] // 8
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2 * eighth, eighth, eighth]}
    tower: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 48, "depth": 2, "num_heads": 2, "patch_size": 4}
    tower |= {"out_hidden_size": text["hidden_size"], "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    architecture = transformers.AutoConfig.for_model(
        "qwen3_vl",
        text_config=_with_special_ids(text) | {"rope_parameters": rope | {"mrope_interleaved": True}},
        vision_config=tower | {"initializer_range": 0.2},
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in _IMAGE_IDS.items()},
    )
    path = _save(folder, transformers.AutoModelForImageTextToText, architecture, tokenizer, seed=0)
    images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "min_pixels": 64, "max_pixels": 33**2}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return path


def _with_special_ids(config: dict[str, Any]) -> dict[str, Any]:
    return config | {"bos_token_id": _BOS, "eos_token_id": _EOS, "pad_token_id": None}


def _save(folder: Path, auto_class: Any, architecture: Any, tokenizer: Any, seed: int) -> str:
    torch.manual_seed(seed)
    save_model(model := auto_class.from_config(architecture, dtype=torch.bfloat16), folder)
    model.generation_config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
