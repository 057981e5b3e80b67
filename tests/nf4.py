"""NF4 by its definition, on a plain model."""

import naive

from truestep.plugins import import_bitsandbytes

LEVELS = import_bitsandbytes("The tests").functional.get_4bit_type("nf4", device="cpu")


def rounded(path):
    """Each block of 64 weights goes to the nearest of 16 levels, times its largest magnitude."""
    module = naive.load(path)
    for name, weight in module.named_parameters():
        if weight.ndim > 1 and (".layers." in name or ".h." in name) and not name.endswith("gate.weight"):
            matrix = weight.data.T if ".h." in name else weight.data
            largest = (blocks := matrix.reshape(-1, 64)).abs().amax(1, keepdim=True)
            matrix.copy_(
                (LEVELS[((blocks / largest)[..., None] - LEVELS).abs().argmin(2)] * largest).view(matrix.shape)
            )
    return module
