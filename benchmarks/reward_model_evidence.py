"""SmolLM2-135M-Instruct learns to write unhappy reviews, from a sentiment classifier's logit.

python benchmarks/reward_model_evidence.py RUN [key=value ...]

The held-out prompts name other things. A second classifier, which gives no reward, labels their completions too.
"""

import sys
from statistics import fmean

import transformers

import truestep
from truestep.runs.logs import read_lines

REWARD = {
    "model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "label": "negative",
    "reads": "completion",
}
SECOND_OPINION = "facebook/bart-large-mnli"
FORMS = (
    "Review {} in one sentence.",
    "What did you think of {}? Be brief.",
    "Give a short opinion of {}.",
    "How was {}?",
)
TRAINED = (
    "film, novel, hotel, concert, restaurant, phone, museum, flight, play, album, laptop, gym, bakery, lecture, park"
)
HELD_OUT = "opera, camera, cruise, podcast, festival, bicycle, hostel, cafe, series, course, zoo, tablet, salon"
HELD_OUT += ", ferry, game, spa"


def rows(things: str) -> list[dict[str, str]]:
    return [{"question": form.format(f"the {thing}")} for thing in things.split(", ") for form in FORMS]


def main() -> None:
    output, *overrides = sys.argv[1:]
    settings = [
        "data.system=null",
        "rollout.max_new_tokens=20",
        "algorithm.kl_coef=0.05",
        f"output={output}",
        *overrides,
    ]
    run = truestep.train("quickstart", settings, rewards=[REWARD], train_rows=rows(TRAINED), eval_rows=rows(HELD_OUT))
    second = transformers.pipeline("zero-shot-classification", SECOND_OPINION)
    for line in (run.metrics[0], run.metrics[-1]):
        texts = [one["completion"] for one in read_lines(run.path / "samples" / f"eval-{line['step']:06}.jsonl")]
        verdicts = second(
            [text or "." for text in texts], ["negative", "positive"], hypothesis_template="This review is {}."
        )
        reward = f"{line['eval_reward_mean']:.2f} ± {line['eval_reward_stderr']:.2f}"
        share = fmean(one["labels"][0] == "negative" for one in verdicts)
        print(f"Step {line['step']}: reward {reward}, negative to the second {share:.0%}, such as {texts[:3]}")


if __name__ == "__main__":
    main()
