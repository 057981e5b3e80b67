"""A vision-language model's processor: it turns images into pixels, and each placeholder into the image's tokens."""

import json
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers
from PIL import Image
from torch import Tensor

# In transformers 5.17, the name at the top of the package refuses to work without torchvision.
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING
from transformers.utils import VIDEO_PROCESSOR_NAME, cached_file

from truestep.data.images import image_size, open_image
from truestep.errors import UserError
from truestep.messages import did_you_mean
from truestep.models.config import PretrainedConfig
from truestep.models.hub import local_copy
from truestep.records import ImageRef

_PER_TOKEN = ("input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids")
_SET_BY_US = ("return_tensors", "return_row_col_info", "data_format", "input_data_format", "device")
_IDEFICS_LARGEST_EDGE = 4096


class Vision:
    def __init__(self, processor: Any, video_settings: Mapping[str, Any] | None) -> None:
        self.processor = processor
        self.placeholder = str(getattr(processor, "boi_token", None) or processor.image_token)
        self._video_settings = video_settings
        self._added_tokens: dict[Hashable, int] = {}

    @classmethod
    def load(cls, model: PretrainedConfig, config: Any, tokenizer: Any) -> "Vision":
        folder, trust = local_copy(model), {"trust_remote_code": model.trust_remote_code}
        image_processor = AutoImageProcessor.from_pretrained(folder, **trust)
        parts = {"tokenizer": tokenizer, "image_processor": _with_options(image_processor, model)}
        known = type(config) in PROCESSOR_MAPPING
        loader = _without_video(PROCESSOR_MAPPING[type(config)]) if known else transformers.AutoProcessor
        vision = cls(loader.from_pretrained(folder, **parts, **trust), _video_settings(folder))
        if model.processor_kwargs:
            try:
                vision._process(vision.placeholder, [Image.new("RGB", (64, 64))])
            except UserError as error:
                raise UserError(f"processor_kwargs of {model.path}: {error}") from error
        return vision

    def encode(self, text: str, image_refs: Sequence[ImageRef]) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the ids [P], with each placeholder expanded, and the vision inputs of a batch of one."""
        outputs = self._process(text, [open_image(image_ref) for image_ref in image_refs])
        inputs = {
            name: value for name, value in outputs.items() if isinstance(value, Tensor) and name not in _PER_TOKEN
        }
        return outputs["input_ids"][0], inputs

    def added_tokens(self, image_ref: ImageRef) -> int:
        """How many tokens longer a prompt becomes when this image's placeholder is expanded."""
        size = image_size(image_ref)
        layout = self._layout(*size)
        if layout not in self._added_tokens:
            self._added_tokens[layout] = (
                self._process(self.placeholder, [Image.new("RGB", size)])["input_ids"].numel() - 1
            )
        return self._added_tokens[layout]

    def save(self, folder: Path) -> None:
        self.processor.chat_template = self.processor.tokenizer.chat_template
        self.processor.save_pretrained(folder)
        self.processor.image_processor.save_pretrained(folder)
        if self._video_settings:
            (folder / VIDEO_PROCESSOR_NAME).write_text(json.dumps(self._video_settings, indent=2))

    def _layout(self, width: int, height: int) -> Hashable:
        image_processor = self.processor.image_processor
        if not _patches_decide_tokens(image_processor):
            return width, height
        try:
            return "patches", image_processor.get_number_of_image_patches(height, width, {})
        except ValueError as error:
            raise UserError(f"the model takes no image of {width} x {height} ({error}). Crop or pad it.") from error

    def _process(self, text: str, images: list[Image.Image]) -> Mapping[str, Any]:
        try:
            return self.processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
        except Exception as error:  # processors check their options and inputs only by using them
            sizes = ", ".join(f"{image.width} x {image.height}" for image in images)
            raise UserError(
                f"the image processor failed on {sizes} pixels ({error}). Check processor_kwargs and the image."
            ) from error


def _patches_decide_tokens(image_processor: Any) -> bool:
    """Whether images with the same predicted patches expand alike, so that one measurement serves many sizes."""
    family = type(image_processor).__name__
    if family.startswith("Idefics3") and image_processor.do_image_splitting:
        # Its prediction misses the stretching of an image whose long edge is not a whole number of tiles.
        edge, tile = image_processor.size["longest_edge"], image_processor.max_image_size["longest_edge"]
        return bool(image_processor.do_resize and edge and edge % tile == 0 and edge <= _IDEFICS_LARGEST_EDGE)
    return family.startswith(("Qwen2VL", "Idefics3")) and image_processor.do_resize


def _without_video(processor_class: Any) -> Any:
    """Video processors need torchvision, and we never call them."""
    attributes = [name for name in processor_class.get_attributes() if name != "video_processor"]
    members = {"get_attributes": classmethod(lambda _: attributes), "__module__": processor_class.__module__}
    return type(processor_class.__name__, (processor_class,), members)


def _video_settings(path: str) -> Mapping[str, Any] | None:
    """Kept only to be saved again, so that the trained model takes videos as the original did."""
    if nested := transformers.ProcessorMixin.get_processor_dict(path)[0].get("video_processor"):
        return nested
    file = cached_file(path, VIDEO_PROCESSOR_NAME, _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(file).read_text()) if file else None


def _with_options(image_processor: Any, model: PretrainedConfig) -> Any:
    if not model.processor_kwargs:
        return image_processor
    known = sorted(name for name in image_processor.valid_kwargs.__annotations__ if name not in _SET_BY_US)
    for name in model.processor_kwargs:
        if name not in known:
            raise UserError(
                f"processor_kwargs: the image processor of {model.path} has no option '{name}'."
                f"{did_you_mean(name, known)} It has {', '.join(known)}."
            )
    # Rebuilt from its settled values: in the stored ones, an old `max_pixels` would win over a new `size`.
    try:
        return type(image_processor).from_dict(image_processor.to_dict() | model.processor_kwargs)
    except Exception as error:
        raise UserError(f"processor_kwargs of {model.path}: {error}. Correct the value.") from error
