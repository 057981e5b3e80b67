"""The environment of `agent-quickstart`, for the rows of the task `lockers`."""


class Office:
    def reset(self, bosses: dict[str, str], lockers: dict[str, int]) -> None:
        self._bosses, self._lockers = bosses, lockers

    def boss(self, name: str) -> str:
        """Gives a person's boss.

        Args:
            name: The person.
        """
        return self._bosses.get(name, "error")

    def locker(self, name: str) -> str:
        """Gives a person's locker number.

        Args:
            name: The person.
        """
        return str(self._lockers.get(name, "error"))
