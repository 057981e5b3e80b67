"""Which of verl's GRPO and distillation scripts pass `check` on a tiny model of their family. Three are also trained.

    python benchmarks/verl_runs.py VERL_CHECKOUT

Only models and data are replaced, and for training the sizes. The sampler is the built-in one, and teachers are local.
It runs the scripts as `verl_examples.py` does.
"""

import io
import logging
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import transformers
from verl_examples import obstacles, words_of

from truestep.compat.verl.fitting import fitted
from truestep.compat.verl.hydra import read_words
from truestep.compat.verl.translate import translate
from truestep.errors import UserError
from truestep.models.loading import auto_class, save_model
from truestep.recipes.load import recipe_values
from truestep.runs.logs import read_lines
from truestep.training.api import check

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import tiny_vision

FAMILIES = {  # by a model's name
    r"deepseek-v3|moonlight": "deepseek_v3",
    r"deepseek-v4": "deepseek_v4",
    r"glm-4.1v": "glm4v",
    r"gpt-oss": "gpt_oss",
    r"hy3": "hy_v3",
    r"nemotron": "nemotron_h",
    r"seed-oss": "seed_oss",
    r"mistral|llama": "llama",
    r"qwen2.5-vl": "qwen2_5_vl",
    r"qwen2.5": "qwen2",
    r"qwen3.5.*-a\d+b": "qwen3_5_moe",
    r"qwen3.5": "qwen3_5",
    r"qwen3-next": "qwen3_next",
    r"qwen3-vl.*-a\d+b": "qwen3_vl_moe",
    r"qwen3-vl": "qwen3_vl",
    r"qwen3.*(-a\d+b|moe)": "qwen3_moe",
    r"qwen3": "qwen3",
}
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 16}
SIZES |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "q_lora_rank": 16, "kv_lora_rank": 16}
SIZES |= {"max_position_embeddings": 2**18, "depth": 2, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4}
TRAINED = ("grpo_trainer/run_qwen3_8b_fsdp.sh", "grpo_trainer/run_qwen3_30b_a3b_megatron.sh")
TRAINED += ("on_policy_distillation_trainer/run_qwen3_8b_fsdp.sh",)
TRAINED += ("ppo_trainer/run_qwen3_8b_fsdp.sh", "ppo_trainer/run_qwen3_8b_megatron.sh")
SMALL = {"data.train_batch_size": 4, "ppo_mini_batch_size": 2, "response_length": 16, "trainer.n_gpus_per_node": 4}
SMALL |= {"megatron.tensor_model_parallel_size": 2, "trainer.total_training_steps": 2}


@cache
def tiny_model(folder: Path, family: str, has_weights: bool, key: str) -> str:
    """The family's default config, made narrow. For `check` it keeps its layers, so that pipelines can be cut."""
    config, tokenizer = transformers.AutoConfig.for_model(family), tiny_vision.make_vision_tokenizer("qwen3_vl")
    tokenizer.add_tokens(
        [f"#### {number % 2}{' ' * number}." for number in range(1, 64)]
    )  # so that some answers are right
    values, folder = config.to_dict(), folder / f"{family}-{has_weights}-{key}"
    for part in filter(None, (values, values.get("text_config"), values.get("vision_config"))):
        sizes = SIZES | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
        sizes |= {"num_hidden_layers": 2, "layer_types": None, "initializer_range": 0.2} if has_weights else {}
        part |= {name: size for name, size in (sizes | {"bos_token_id": None}).items() if name in part}
    if "vision_config" in values:
        tiny_vision.save_vision_model(folder, "qwen2_5_vl" if family in ("qwen2_5_vl", "glm4v") else "qwen3_vl")
        names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
        values |= dict(zip(names, tokenizer.convert_tokens_to_ids(tiny_vision.QWEN_SPECIALS), strict=True))
    values |= {"id2label": {0: "score"}} if "reward_model" in key else {}
    (config := type(config).from_dict(values)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "model.safetensors").touch()
    if has_weights:
        save_model(auto_class(config).from_config(config), folder)
    return str(folder)


def rows_file(folder: Path, sources: list[str], has_images: bool) -> str:
    tiny_vision.picture(32, 32).save(image := io.BytesIO(), "png")
    rows = []
    for number in range(16):
        source = sources[number % len(sources)]
        images = [{"bytes": image.getvalue()}] * (has_images and (len(sources) == 1 or "geo" in source))
        prompt = [{"role": "user", "content": f"{'<image>' * len(images)}What is {number} mod 2?"}]
        truth = {"style": "rule", "ground_truth": str(number % 2)}
        rows.append({"data_source": source, "prompt": prompt, "reward_model": truth, "images": images})
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    return str(folder / "rows.parquet")


def replaced(words: list[str], folder: Path, has_weights: bool) -> list[str]:
    given: dict[str, Any] = read_words(words)
    models = {key: name.lower() for key, name in given.items() if key.endswith(("model.path", ".model_path"))}
    families = {key: next(f for pattern, f in FAMILIES.items() if re.search(pattern, n)) for key, n in models.items()}
    sources = [name for key, name in given.items() if re.fullmatch(r"distillation\..*\.key", key)] or ["openai/gsm8k"]
    data = rows_file(folder, sources, has_images=bool(re.search("geo3k", str(given["data.train_files"]).lower())))
    changes = {key: tiny_model(folder, family, has_weights, key) for key, family in families.items()}
    changes |= {"data.train_files": data, "data.val_files": data}
    for ending, size in SMALL.items() if has_weights else ():
        changes |= dict.fromkeys(
            [key for key in given if key.endswith(ending)] or [ending] * ending.startswith("trainer"), size
        )
    return [*words, *(f"++{key}={value}" for key, value in changes.items())]


def checked(words: list[str]) -> tuple[bool, str]:
    try:
        recipe, notices = fitted(translate(words, has_vllm=False).recipe)
        list(check(recipe_values(recipe), (), ()))
    except UserError as error:
        return False, str(error).split(". ")[0]
    return True, " ".join(["passes", *(re.findall(r"So the run takes (.*), which", notice)[0] for notice in notices)])


def trained(words: list[str], folder: Path) -> str:
    command = [sys.executable, "-m", "truestep", "verl", *words, f"++trainer.default_local_dir={folder}"]
    ended = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"WANDB_MODE": "disabled"})
    if ended.returncode:
        return f"failed: {ended.stderr[-2000:]}"
    layout = re.search(r"The \w+ engine.*", ended.stdout + ended.stderr)
    steps = [line for line in read_lines(folder / "metrics.jsonl") if line["step"]]
    shown = ("updates", "grad_norm", "logp_diff_abs_max")
    return f"{layout and layout[0]} " + ", ".join(
        f"{name} {[float(f'{s[name]:.2g}') for s in steps]}" for name in shown
    )


def main() -> None:
    examples, counts = Path(sys.argv[1], "examples").absolute(), Counter[str]()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.chdir(examples.parent)  # where the scripts find their reward files
        for script in TRAINED:
            words = replaced(words_of(examples / script)[2:], folder, has_weights=True)
            print(f"{script}: {trained(words, folder / script.replace('/', '-'))}", flush=True)
        for kind in ("grpo_trainer", "ppo_trainer", "on_policy_distillation_trainer"):
            for script in sorted(examples.rglob(f"{kind}/*.sh")):
                if not obstacles(words := words_of(script)):
                    passes, outcome = checked(replaced(words[2:], folder, has_weights=False))
                    counts.update({f"{kind} translate": 1, f"{kind} pass": passes})
                    print(f"{script.relative_to(examples)}: {outcome}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
