"""How far each task of a body has got, in terms that still mean something after a resume has changed its path."""

from __future__ import annotations

_LONGEST_PATH = 200  # A task that is nested deeper counts as its parent.
TASK, TIMER, HANDLING = ".", "#", "!"  # What is added to a place for a task, a timer and a handler's draws.


class Cursor:
    """The state of one task. A *place* is the number of the last call that it made, or else where it began.

    Calls that are made while an error is being handled leave the place as it is. So what follows a `try` has one
    place, whether or not the step in it failed.
    """

    place = ""
    followed = ""  # The place in the earlier generation. Only a call that was made back then moves it.
    last_same = ""  # The number that its last call had back then, leaving out those that may be new.
    path = ""  # See `Details.task`.
    handling = False  # It began while an error was being handled.
    sagas: tuple[int, ...] = ()  # The numbers of the sagas whose blocks it is in.
    undoes = 0  # The saga whose undo steps it is running.
    in_graph = False
    not_before = 0.0  # For a node of a graph: a result from before this time is out of date.
    diverged = False  # Its last call is not one whose result was kept.
    lost = False  # It has made a new call that no retry explains, as after an edit, so its place says little.
    drew = False  # Since its last kept result, it has drawn a value that may not be the one drawn before.
    follows_rerun = False  # The call that it follows had succeeded, and has been run again.
    _tasks = 0

    def __init__(self) -> None:
        self._made: dict[str, int] = {}  # How many tasks and timers it has made at its place,
        self._made_following: dict[str, int] = {}  # and at the place that it follows.

    def move(self, number: int) -> None:
        """Note that the task has made the call with this number."""
        self.place = str(number)
        self._made.clear()

    def follow(self, number: int) -> None:
        """Note that it has got past the call that had this number in the earlier generation."""
        self.followed = str(number)
        self._made_following.clear()

    def branch(self, kind: str) -> tuple[str, str]:
        """The place, and the place to follow, of the next `TASK` or `TIMER` that it makes."""
        own = self._made[kind] = self._made.get(kind, 0) + 1
        earlier = self._made_following[kind] = self._made_following.get(kind, 0) + 1
        return f"{self.place}{kind}{own}", f"{self.followed}{kind}{earlier}"

    def spawn(self, position: int, handling: bool) -> Cursor:
        """The cursor of a task that this one starts."""
        self._tasks += 1
        child = Cursor()
        child.place, child.followed = self.branch(TASK)
        child.path = f"{self.path}/{self._tasks}@{position}" if len(self.path) < _LONGEST_PATH else self.path
        child.handling = self.handling or handling
        child.sagas = self.sagas
        child.undoes = self.undoes
        child.last_same = self.last_same
        child.in_graph = self.in_graph
        child.not_before = self.not_before
        child.diverged = self.diverged
        child.drew = self.drew
        child.lost = self.lost or self.follows_rerun
        return child


def ancestry(path: str) -> list[tuple[str, float]]:
    """Each task from the body's own to this one, with the position at which it started the next."""
    parts = path.split("/")
    started = [float(part.partition("@")[2]) for part in parts[1:]]
    return [("/".join(parts[: depth + 1]), position) for depth, position in enumerate([*started, float("inf")])]
