"""Which of TRL's GRPO examples `truestep.trl` accepts, and two steps of training with some of them.

    python benchmarks/trl_examples.py TRL_CHECKOUT [--train] [--model PATH --vision-model PATH]

Each script or notebook is run as it is, in an empty folder, with another import, model and data. It is accepted if it
reaches `trainer.train()`. Environments' servers are stand-ins, and trackers and uploads are turned off. The examples
run with your rights, so use a checkout that you trust. The models are small and random, or those that you name
and have downloaded.
"""

import argparse
import builtins
import contextlib
import json
import os
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}

import datasets
import transformers
import trl.rewards  # noqa: F401
from PIL import Image

import truestep.trl
from truestep.data.config import DataConfig
from truestep.data.render import Renderer
from truestep.models.config import PretrainedConfig
from truestep.selftest.models import save_text_model, save_vision_model

SMALL = "--max_completion_length 32"
TRAINED = {  # with the arguments that its own usage names
    "gspo.py": f"{SMALL} --use_peft --importance_sampling_level sequence --loss_type grpo",
    "grpo_vlm.py": f"{SMALL} --use_peft --lora_target_modules q_proj v_proj",
    "grpo_agent.py": SMALL,
    "grpo_continuous_batching.py": SMALL,
    "grpo_2048.py": "",
    "grpo_trl_lora_qlora.ipynb": "",
}
# One for each completion of a group. With the default of one, TRL refuses them too.
REQUIRED = {f"carla{kind}.py": "--env-urls first second" for kind in ("", "_vlm", "_vlm_gemma")}
SIZES = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
HUB_MODEL = re.compile(r"""(?<=["'])(Qwen|google|mistralai|EssentialAI|meta-llama)/[\w.-]+(?=["'])""")
STOOD_IN_FOR = ("trl.experimental", "subprocess", "requests")


class Reached(BaseException):
    """The example has done what is asked of it."""


def code_of(example: Path) -> str:
    if example.suffix == ".py":
        return example.read_text()
    cells = (
        "".join(cell["source"]) for cell in json.loads(example.read_text())["cells"] if cell["cell_type"] == "code"
    )
    return re.sub(r"(?m)^\s*[!%].*$", "", "\n".join(cells))


def load_dataset(path: str, *_: Any, split: Any = None, **__: Any) -> Any:
    """Under the column names of all the examples' data sets. A small model earns their rewards only by copying."""
    answer = "#### 4" if "gsm8k" in path else "*yes*" if "biogrid" in path else r"<think>Add.</think> \boxed{4}"
    task = f"Repeat this line exactly, and write nothing else: {answer}"
    row = {"problem": task, "solution": "$4$", "question": f"Does the gene bind? {task}", "messages": ""}
    rows: list[dict[str, Any]] = [row | {"answer": "yes" if "biogrid" in path else "#### 4"}] * 120
    if path == "prompts":
        rows = [row | {"prompt": [{"role": "user", "content": row["problem"]}]} for row in rows]
    if "multimodal" in path:
        picture = {"image": Image.new("RGB", (40, 40), "red"), "original_question": "", "original_answer": ""}
        rows = [row | picture for row in rows]
    data = datasets.Dataset.from_list(rows)
    return [data] * len(split) if isinstance(split, list) else data if split else {"train": data, "test": data}


class Tasks:
    """In place of a hosted suite of tasks, which gives the rows, the environment and the rewards."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.train_dataset, self.environment_factory = load_dataset("prompts", split="train"), Tasks
        self.reward_funcs = [lambda prompts, **_: [0.0] * len(prompts)]

    def reset(self, **_: Any) -> None: ...


def importing(name: str, *arguments: Any, **keywords: Any) -> Any:
    """The example's own `import`."""
    if name.startswith(STOOD_IN_FOR) or not find_spec(name.partition(".")[0]):
        return mock.MagicMock(HarborSpec=Tasks, OpenRewardSpec=Tasks)
    return truestep.trl if name == "trl" else builtins.__import__(name, *arguments, **keywords)


def stand_ins(model: str, trains: bool, ends_after: bool, logs: list[dict[str, float]]) -> list[Any]:
    kind: Any = truestep.trl.GRPOTrainer
    begin, train = kind.__init__, kind.train

    def offline(trainer: Any, *given: Any, args: Any, **named: Any) -> None:
        args.report_to, args.push_to_hub = [], False
        begin(trainer, *given, args=args, **named)

    def two_steps(trainer: Any) -> Any:
        trainer.args.max_steps, trainer.args.logging_steps = 2, 1
        output = train(trainer) if trains else None
        logs.extend(trainer.state.log_history)
        if ends_after:
            raise Reached
        return output

    def processor(*_: Any, **__: Any) -> Any:  # the real class would want torchvision, for videos
        return Renderer.load(PretrainedConfig(path=model), DataConfig()).processor

    return [
        mock.patch.multiple(kind, __init__=offline, train=two_steps),
        mock.patch.object(datasets, "load_dataset", load_dataset),
        mock.patch.object(transformers.AutoProcessor, "from_pretrained", processor),
        mock.patch("huggingface_hub.notebook_login"),
        mock.patch("torch.cuda.get_device_properties", lambda _: mock.Mock(total_memory=1)),
        mock.patch("torch.cuda.max_memory_reserved", lambda: 0),
        mock.patch("socket.socket.connect", side_effect=OSError("the examples run without a network")),
    ]


def run(example: Path, text_model: str, vision_model: str, trains: bool) -> str:
    model = vision_model if re.search(r"_vlm?\b|_vlm_|browsergym\.", example.name) else text_model
    code = re.sub(r"\w+ForConditionalGeneration", "AutoModelForImageTextToText", HUB_MODEL.sub(model, code_of(example)))
    words = REQUIRED.get(example.name, "")
    if "TrlParser" in code:
        words = f"--model_name_or_path {model} --output_dir out {TRAINED.get(example.name, '')}"
        words += " --dataset_name prompts --reward_funcs accuracy_reward" * (example.name == "grpo.py")
    logs: list[dict[str, float]] = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        for patch in stand_ins(model, trains, not trains or example.suffix != ".py", logs):
            stack.enter_context(patch)
        sys.argv, main = [example.name, *words.split()], vars(sys.modules["__main__"]).copy()
        names = {
            "__name__": "__main__",
            "__file__": str(example),
            "__builtins__": vars(builtins) | {"__import__": importing},
        }
        try:
            exec(compile(code, example, "exec"), main | names)
        except Reached:
            pass
        except (Exception, SystemExit) as error:
            return f"refused: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
        else:
            if not logs:
                return "refused: it never called train()"
    steps = [f"loss {x['loss']:.2g}, gradient {x['grad_norm']:.2g}" for x in logs if "grad_norm" in x]
    return f"trained: {'; '.join(steps)}" if trains else "accepted"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--train", nargs="*", metavar="NAME", help=f"by default {', '.join(TRAINED)}")
    parser.add_argument("--model")
    parser.add_argument("--vision-model")
    args = parser.parse_args()
    files = sorted(
        file
        for pattern in ("examples/**/*.py", "examples/**/*.ipynb", "trl/scripts/*.py")
        for file in args.checkout.resolve().glob(pattern)
    )
    examples = [file for file in files if re.search(r"\bGRPOTrainer\(", file.read_text())]
    if trains := args.train is not None:
        examples = [example for example in examples if example.name in (args.train or TRAINED)]
    if not examples:
        parser.error(f"{args.checkout} has no such example. Name a checkout of TRL.")
    with tempfile.TemporaryDirectory() as folder:
        text = args.model or save_text_model(Path(folder, "text"), "qwen3", **SIZES)
        vision, outcomes = args.vision_model or save_vision_model(Path(folder, "vision"), **SIZES), []
        for example in examples:
            with ProcessPoolExecutor(1, get_context("fork")) as fresh:
                outcomes.append(fresh.submit(run, example, text, vision, trains).result())
            print(f"{example.relative_to(args.checkout.resolve())}: {outcomes[-1]}", flush=True)
    good = sum(not outcome.startswith("refused") for outcome in outcomes)
    print(f"{good} of {len(outcomes)} {'trained' if trains else 'accepted'}.")


if __name__ == "__main__":
    main()
