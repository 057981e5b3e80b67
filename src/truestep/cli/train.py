from truestep.cli.arguments import AllowChange, Overrides, RecipeName


def command(recipe: RecipeName, overrides: Overrides = None, allow_change: AllowChange = None) -> None:
    """Train, or resume if `output` holds this run."""
    from truestep.training.api import train

    train(recipe, overrides or (), allow_change=allow_change or ())
