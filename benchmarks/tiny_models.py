"""The test suite's tiny random models, for benchmarks that measure something other than the model."""

import runpy
from pathlib import Path

_TINY = runpy.run_path(str(Path(__file__).parent.parent / "tests" / "tiny.py"))
make_tokenizer, save_model = _TINY["make_tokenizer"], _TINY["save_model"]
