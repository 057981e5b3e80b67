"""Writes a trained model as `save_pretrained` would, with no more than one of its layers in memory.

The model that it is given is used up.
"""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from truestep.engines.storage import Stored
from truestep.models.adapters import merge_into
from truestep.models.layers import decoder_layers
from truestep.models.loading import save_model
from truestep.models.lora import lora_layers, saved_modules
from truestep.models.mapped import Mapped, under_plain_names
from truestep.models.weight_files import ModelWriter


def write_trained(
    mapped: Mapped, adapter: Any, stored: Stored | None, wide: torch.dtype, dtype: torch.dtype, folder: Path
) -> None:
    """`stored` has the trained weights, unless they are in place. An adapter is merged in `wide`."""
    for place, wrapper in saved_modules(mapped.module).items():
        mapped.module.set_submodule(place, wrapper.modules_to_save["default"])
    module, places = mapped.module, {part: name for name, part in mapped.module.named_modules()}
    trained = {weight: name for name, weight in module.named_parameters() if weight.requires_grad and stored}

    def load(part: nn.Module) -> None:
        for weight in part.parameters():
            weight.data = (
                torch.empty_like(weight, dtype=wide) if weight in trained else mapped.read(weight).to(wide, copy=True)
            )
        if stored and (own := {trained[weight]: weight for weight in part.parameters() if weight in trained}):
            stored.load(own)

    def as_in_checkpoints(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        kept = {name.replace(".base_layer", ""): x for name, x in tensors.items() if ".lora_" not in name}
        return revert_weight_conversion(
            under_plain_names(module), {n: x.to(dtype) if x.is_floating_point() else x for n, x in kept.items()}
        )

    uses = Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))
    with ModelWriter(folder) as writer:
        for layer in decoder_layers(module):
            if any(uses[weight] > 1 for weight in layer.parameters()):
                continue  # layers that share weights are written together, at the end
            load(layer)
            for _, _, adapted in lora_layers(layer) if adapter else ():
                adapted.merge()
            writer.add(as_in_checkpoints(layer.state_dict(prefix=f"{places[layer]}.")))
            for weight in layer.parameters():
                weight.data = weight.new_empty(0)
            layer._modules, layer._parameters, layer._buffers = {}, {}, {}
        load(module)
        if adapter:
            merge_into(module, adapter)
        unique = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
        writer.add(as_in_checkpoints({name: x for name, x in module.state_dict().items() if name in unique}))
        save_model(module.to(dtype), folder, weights={})
