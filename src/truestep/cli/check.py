from truestep.cli.arguments import AllowChange, Overrides, RecipeName
from truestep.messages import plain


def command(recipe: RecipeName, overrides: Overrides = None, allow_change: AllowChange = None) -> None:
    """Find what would stop or spoil the run, without training or writing to `output`."""
    from truestep.training.api import check

    for finding in check(recipe, overrides or (), allow_change or ()):
        print(plain(finding), flush=True)
