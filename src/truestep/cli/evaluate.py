import json

from truestep.cli.arguments import Overrides, RecipeName


def command(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Score `model.path` on `data.eval`, and print the metrics as one line of JSON."""
    from truestep.system.safe_json import json_safe
    from truestep.training.api import evaluate

    print(json.dumps({"eval_reward_mean": None} | json_safe(evaluate(recipe, overrides or ()))))
