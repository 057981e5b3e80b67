"""Start-up time and memory against the number of rows: loading a JSONL file, and finding the prompts that are too long.

Run it as `python benchmarks/data_scale.py`. Each size is measured in a fresh process.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path


def write_rows(path: Path, count: int) -> None:
    with path.open("w") as file:
        for number in range(count):
            row = {"question": f"What is {number} + {number % 97}?", "answer": str(number + number % 97)}
            file.write(json.dumps(row) + "\n")


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(path: Path, model: str) -> str:
    from truestep.data.config import DataConfig
    from truestep.data.lengths import drop_overlong
    from truestep.data.load import load_data
    from truestep.data.order import DataIterator
    from truestep.data.render import Renderer
    from truestep.models.config import PretrainedConfig

    config = DataConfig(train=str(path))
    renderer = Renderer.load(PretrainedConfig(path=model), config)
    before, start = peak_megabytes(), time.process_time()
    data = load_data(config, seed=0)
    loaded = time.process_time()
    rows, _ = drop_overlong(data.train, renderer, config.max_prompt_tokens, "prompt")
    DataIterator(rows, seed=0, shuffle=True).take(8)
    end, peak = time.process_time(), peak_megabytes()
    seconds = f"{loaded - start:.1f} | {end - loaded:.1f} | {(end - start) / len(rows) * 1e6:.0f}"
    return f"| {len(rows):,} | {seconds} | {peak:.0f} | {peak - before:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="only its tokenizer is loaded")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    print("| Rows | Loading, CPU s | Measuring, CPU s | Microseconds a row | Peak MB | Of that, for the rows |")
    print("|---|---|---|---|---|---|")
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as process:
            path = Path(folder, "rows.jsonl")
            write_rows(path, count)
            print(process.submit(measure, path, arguments.model).result(), flush=True)


if __name__ == "__main__":
    main()
