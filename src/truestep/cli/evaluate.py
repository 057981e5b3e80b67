import json

from truestep.cli.arguments import Overrides, RecipeName


def command(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Score `model.path` on `data.eval`, and print the metrics as one line of JSON."""
    from truestep.api import evaluate
    from truestep.runs.logs import strict

    print(json.dumps({"eval_reward_mean": None} | strict(evaluate(recipe, overrides or ()))))
