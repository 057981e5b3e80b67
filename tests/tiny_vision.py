"""Tiny random vision-language models, saved as Hugging Face folders."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tiny import BOS, EOS, PAD, make_tokenizer

FAMILIES = ("qwen3_vl", "qwen2_5_vl", "idefics3")
QWEN_SPECIALS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
IDEFICS_SPECIALS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
IDEFICS_SPECIALS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]

_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4, "initializer_range": 0.2}


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def make_vision_tokenizer(family):
    if family == "idefics3":
        return make_tokenizer(_template("<image>"), extra_specials=IDEFICS_SPECIALS)
    return make_tokenizer(_template("<|vision_start|><|image_pad|><|vision_end|>"), extra_specials=QWEN_SPECIALS)


def save_vision_model(folder, family, seed=0, image_side=2, split_images=False, edit=None, **text_config):
    """A square image of 32 pixels or more becomes `image_side` squared image tokens (up to `image_side` 4).

    Qwen's grid follows the image's proportions. With `split_images`, Idefics3 adds up to 2 x 2 tiles of that many.
    `edit(model)` may change the weights before they are saved.
    """
    if family == "idefics3" and getattr(transformers.Idefics3ImageProcessorPil, "is_dummy", False):
        pytest.skip("this release of transformers needs torchvision for it")
    tokenizer = make_vision_tokenizer(family)
    text = _TEXT | {"vocab_size": len(tokenizer)} | text_config
    if family == "idefics3":
        config, images, processor = _idefics3(tokenizer, text, image_side, split_images)
    else:
        config, images, processor = _qwen(family, tokenizer, text, image_side)
    torch.manual_seed(seed)
    model_config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **config)
    model = transformers.AutoModelForImageTextToText.from_config(model_config, attn_implementation="eager").eval()
    if edit:
        with torch.no_grad():
            edit(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(images))
    Path(folder, "processor_config.json").write_text(json.dumps(processor))
    return str(folder)


def _template(image):
    return (
        "{% for m in messages %}<|im_start|>{{ m['role'] }}\n"
        "{% if m['content'] is string %}{{ m['content'] }}{% else %}{% for part in m['content'] %}"
        "{% if part['type'] == 'image' or 'image' in part %}" + image + "{% else %}{{ part['text'] }}{% endif %}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def _qwen(family, tokenizer, text, image_side):
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    config = dict(zip(names, tokenizer.convert_tokens_to_ids(QWEN_SPECIALS), strict=True))
    tower = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": text["hidden_size"]}
    rope = {"rope_type": "default", "rope_theta": 100.0}  # low, so that every axis turns far enough to matter
    if family.startswith("qwen3_vl"):
        tower |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
        text = {
            "head_dim": 16,
            "rope_parameters": rope | {"mrope_section": [4, 2, 2], "mrope_interleaved": True},
        } | text
    else:
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
        text = {"rope_parameters": rope | {"mrope_section": [2, 3, 3]}} | text
    images = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 4,
        "min_pixels": 8 * 8,
        "max_pixels": (8 * image_side + 1) ** 2,
    }
    processor = {"processor_class": "Qwen3VLProcessor" if "qwen3_vl" in family else "Qwen2_5_VLProcessor"}
    return config | {"text_config": text, "vision_config": tower}, images, processor


def _idefics3(tokenizer, text, image_side, split_images):
    tile = 8 * image_side
    config = {
        "text_config": text | {"model_type": "llama", "pad_token_id": PAD},
        "vision_config": _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": tile},
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "pad_token_id": PAD,
        "scale_factor": 2,
    }
    images = {
        "image_processor_type": "Idefics3ImageProcessor",
        "do_image_splitting": split_images,
        "size": {"longest_edge": 2 * tile},
        "max_image_size": {"longest_edge": tile},
    }
    return config, images, {"processor_class": "Idefics3Processor", "image_seq_len": image_side**2}
