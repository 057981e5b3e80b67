"""The ways in which a run ends early without being a bug of ours."""


class UserError(Exception):
    """A mistake in the recipe, the data or the environment. The message names the cause and the remedy."""


class RunFailed(Exception):
    """The run cannot go on (a full disk, failing rewards). Its last checkpoint is intact."""


class Unsavable(RunFailed):
    """The present weights are not worth a checkpoint."""


class Diverged(Unsavable):
    """The numbers are no longer finite."""


class Interrupted(BaseException):
    """A signal stopped the run, which the same command resumes. Not an `Exception`, so that nothing swallows it."""
