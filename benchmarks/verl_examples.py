"""Which of verl's example scripts translate, and whether our table of its defaults is right.

    python benchmarks/verl_examples.py VERL_CHECKOUT

Each script is run by bash in an empty folder, with an empty PATH and with every program replaced by one that does
nothing; Python's stand-in writes down its arguments. A program named by its full path would still run, so use a
checkout that you trust.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import yaml

from truestep.compat.verl.hydra import read_words
from truestep.compat.verl.keys import KEYS, SHARED_WITH_THE_CRITIC
from truestep.compat.verl.translate import translate
from truestep.errors import UserError

STAND_INS = r"""
command_not_found_handle() { :; }
ulimit() { :; }
tee() { while read -r _; do :; done; }
python3() { [ "$1" = -m ] && printf '%s\0' "$@" > "$WORDS"; [ "$1" != -c ]; }
python() { python3 "$@"; }
uv() { while [ $# -gt 0 ] && [[ $1 != python* ]]; do shift; done; "$@"; }
"""
ACCELERATORS = 8  # on a node, as in the scripts
# What some scripts insist on being told.
PLACES = ("HOME", "HDFS_ROOT", "DATA_ROOT", "RAY_DATA_HOME", "LORA_ADAPTER_PATH", "KIMI_K2_6_MODEL_PATH", "CKPT_DIR")


def words_of(script: Path) -> list[str]:
    """What follows `python`, or nothing if the script never gets there."""
    with tempfile.TemporaryDirectory() as folder:
        stand_ins, words = Path(folder, "stand_ins"), Path(folder, "words")
        stand_ins.write_text(STAND_INS)
        environment = dict.fromkeys(PLACES, "/absent") | {"INFER_BACKEND": "vllm"}
        environment |= {"PATH": f"{folder}/empty", "BASH_ENV": str(stand_ins), "WORDS": str(words)}
        command = [str(shutil.which("bash")), str(script.resolve())]
        subprocess.run(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=20)
        return words.read_text().split("\0")[:-1] if words.exists() else []


def obstacles(words: list[str]) -> list[str]:
    if words[:2] != ["-m", "verl.trainer.main_ppo"]:
        return [f"it starts {words[1] if words else 'no trainer'}"]
    try:
        translate(words[2:], has_vllm=True, accelerators=ACCELERATORS)
    except UserError as error:
        lines = str(error).splitlines()[1:] or [str(error)]
        return [re.split(r"\.(?: |$)", line.rpartition(": ")[2])[0] for line in lines]
    return []


def wrong_defaults(checkout: Path) -> list[str]:
    values = {}
    for name in ("veomni_", "megatron_", ""):  # the last has the say
        config = yaml.safe_load((checkout / f"verl/trainer/config/_generated_ppo_{name}trainer.yaml").read_text())
        values |= flattened(config)
    compared = {key: values[key] for key, (_, ours) in KEYS.items() if ours is not None and key in values}
    compared = {
        key: value for key, value in compared.items() if not (key in SHARED_WITH_THE_CRITIC and "${" in str(value))
    }
    print(f"Defaults compared with verl's YAML: {len(compared)}")
    return [f"{key}: {KEYS[key].default} here, {v} in verl" for key, v in compared.items() if KEYS[key].default != v]


def flattened(config: dict, prefix: str = "") -> dict:
    leaves = {}
    for name, value in config.items():
        leaves |= flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return leaves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    checkout = parser.parse_args().checkout
    scripts, translated, reasons = Counter(), Counter(), Counter()
    for script in sorted((checkout / "examples").rglob("*.sh")):
        if {"sft", "generation"} & set(script.relative_to(checkout).parts):
            continue
        words = words_of(script)
        kind = {"grpo_trainer": "GRPO", "on_policy_distillation_trainer": "distillation"}.get(
            script.parent.name, "other"
        )
        found = obstacles(words)
        scripts[kind] += 1
        translated[kind] += not found
        reasons.update((kind, reason) for reason in found)
        model = "" if found else read_words(words[2:])["actor_rollout_ref.model.path"]
        print(f"{script.relative_to(checkout / 'examples')}: {' | '.join(found) or f'translates ({model})'}")
    for kind, count in scripts.items():
        print(f"\n{kind}: {translated[kind]} of {count} translate. Scripts by obstacle (one may have several):")
        print("".join(f"{n:4} {reason}\n" for (of, reason), n in reasons.most_common() if of == kind))
    sys.exit("\n".join(wrong_defaults(checkout)) or None)


if __name__ == "__main__":
    main()
