from truestep.records import Row
from truestep.rewards.config import RewardConfig, ScoringConfig
from truestep.rewards.records import Sample
from truestep.rewards.scorer import Scorer


def batch(*groups, **columns):
    """A group is a string of its completions, such as "1 2 3". The rows' origins are "line 1" and so on."""
    rows = [Row("Q", columns, f"line {number}") for number in range(1, len(groups) + 1)]
    return [
        Sample(rows[number], text, [7] * len(text), number)
        for number, group in enumerate(groups)
        for text in group.split()
    ]


def scorer(*rewards, **scoring):
    configs = [RewardConfig(**(reward if isinstance(reward, dict) else {"fn": reward})) for reward in rewards]
    return Scorer(configs, ScoringConfig(**scoring))


def score(samples, *rewards, **scoring):
    with scorer(*rewards, **scoring) as scoring_run:
        return scoring_run.score(samples, step=1, total_steps=10)
