"""Search spaces: what may be drawn, and turning what was drawn into a trial's config."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from actorflow._trials.session import takes


class Domain:
    """A place in a space that differs between trials. A draw is a number; for a list of values, an index."""

    def value_of(self, drawn: Any) -> Any:
        return drawn

    def draw_of(self, value: Any) -> Any:
        return value

    def outline(self) -> object:
        """A value that is equal for domains that the same draws fit."""
        return self


@dataclasses.dataclass(frozen=True)
class Range(Domain):
    """Numbers from `low` to `high`, both included."""

    low: float
    high: float
    whole: bool = False
    log: bool = False
    step: float | None = None

    def value_of(self, drawn: Any) -> Any:
        """Multiples of a step as people write them: 0.3, and not 0.30000000000000004."""
        if self.step is None or self.whole:
            return drawn
        return float(round(drawn / self.step) * Decimal(str(self.step)))


@dataclasses.dataclass(frozen=True)
class Normal(Range):
    """A normal distribution. What is drawn is a quantile."""

    curve: statistics.NormalDist = dataclasses.field(default_factory=statistics.NormalDist)

    def value_of(self, drawn: Any) -> Any:
        return self.curve.inv_cdf(drawn)

    def draw_of(self, value: Any) -> Any:
        return self.curve.cdf(value)


@dataclasses.dataclass(frozen=True, eq=False)
class Choice(Domain):
    """One of a list of values. What is drawn is its index."""

    categories: list[Any]

    def value_of(self, drawn: Any) -> Any:
        return self.categories[drawn]

    def draw_of(self, value: Any) -> Any:
        return self.categories.index(value)

    def outline(self) -> object:
        return type(self), len(self.categories)


class Grid(Choice):
    """A list of values that are each tried in turn."""


@dataclasses.dataclass(frozen=True)
class Function(Domain):
    """What a `sample_from` function returns."""

    function: Callable[..., Any] = dataclasses.field(compare=False)


def _bounds(name: str, lower: float, upper: float, *, log: bool = False) -> None:
    if not (math.isfinite(lower) and math.isfinite(upper) and lower <= upper) or (log and lower <= 0):
        raise ValueError(f"{name}({lower!r}, {upper!r}) needs finite bounds, the lower first{' and above 0' * log}")


def _multiples(name: str, lower: float, upper: float, q: float) -> tuple[Decimal, Decimal]:
    _bounds(name, lower, upper)
    if not 0 < q < math.inf:
        raise ValueError(f"{name} needs a q above 0, not {q!r}")
    step = Decimal(str(q))
    low, high = math.ceil(Decimal(str(lower)) / step) * step, math.floor(Decimal(str(upper)) / step) * step
    if low > high:
        raise ValueError(f"{name} finds no multiple of {q!r} between its bounds")
    return low, high


def uniform(lower: float, upper: float) -> Domain:
    """A number from `lower` to `upper`."""
    _bounds("uniform", lower, upper)
    return Range(lower, upper)


def quniform(lower: float, upper: float, q: float) -> Domain:
    """A multiple of `q` from `lower` to `upper`, both included."""
    low, high = _multiples("quniform", lower, upper, q)
    return Range(float(low), float(high), step=q)


def loguniform(lower: float, upper: float) -> Domain:
    """A number whose logarithm is uniform."""
    _bounds("loguniform", lower, upper, log=True)
    return Range(lower, upper, log=True)


def randint(lower: int, upper: int) -> Domain:
    """A whole number from `lower` up to, but not including, `upper`."""
    return _whole_range(lower, upper)


def _whole_range(lower: int, upper: int) -> Range:
    if operator.index(lower) >= operator.index(upper):
        raise ValueError(f"randint({lower}, {upper}) has nothing to draw, since the upper bound is left out")
    return Range(int(lower), int(upper) - 1, whole=True)


def lograndint(lower: int, upper: int) -> Domain:
    """Like `randint`, with a logarithm that is uniform."""
    _bounds("lograndint", lower, upper, log=True)
    return dataclasses.replace(_whole_range(lower, upper), log=True)


def qrandint(lower: int, upper: int, q: int = 1) -> Domain:
    """A whole multiple of `q` from `lower` to `upper`. The upper bound is included unless `q` is 1."""
    if operator.index(q) == 1:
        return randint(lower, upper)
    low, high = _multiples("qrandint", lower, upper, q)
    return Range(int(low), int(high), whole=True, step=int(q))


def randn(mean: float = 0.0, sd: float = 1.0) -> Domain:
    """A number from a normal distribution."""
    if not (math.isfinite(mean) and 0 < sd < math.inf):
        raise ValueError(f"randn({mean!r}, {sd!r}) needs a finite mean, and an sd above 0")
    return Normal(1e-9, 1 - 1e-9, curve=statistics.NormalDist(mean, sd))


def _listed(name: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str) or not (listed := list(values)):
        raise ValueError(f"{name} needs a list with at least one value, not {values!r}")
    return listed


def choice(categories: Iterable[Any]) -> Domain:
    """One of these values, which may be anything, even spaces of their own."""
    return Choice(_listed("choice", categories))


def grid_search(values: Iterable[Any]) -> dict[str, list[Any]]:
    """Each of these values in turn. Every combination of a space's grids is run `num_samples` times."""
    return {"grid_search": _listed("grid_search", values)}


def sample_from(func: Callable[..., Any]) -> Domain:
    """What `func(config)` returns, where `config` has the trial's other values, by key or as attributes."""
    if not callable(func):
        raise TypeError(f"sample_from takes a function, not {func!r}")
    return Function(func if takes(func, None) else functools.partial(_without_config, func))


def _without_config(func: Callable[[], Any], config: object) -> Any:
    return func()


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    return node.items() if type(node) is dict else enumerate(node) if type(node) in (list, tuple) else ()


def _as_domain(node: Any) -> Any:
    is_grid = type(node) is dict and node.keys() == {"grid_search"}
    return Grid(_listed("grid_search", node["grid_search"])) if is_grid else node


class _Branch:
    """A dict, list or tuple with a domain somewhere within. Constants are left as they are, however large."""

    def __init__(self, kind: type, parts: dict[Any, Any]) -> None:
        self.kind, self.parts = kind, parts


def _compiled(node: Any) -> Any:
    """A part of a space, with a `_Branch` for each container that holds a domain."""
    if isinstance(node := _as_domain(node), Choice):
        return type(node)(list(map(_compiled, node.categories)))
    parts = {key: _compiled(child) for key, child in _children(node)}
    return _Branch(type(node), parts) if any(isinstance(part, Domain | _Branch) for part in parts.values()) else node


def _join(name: str, key: Any) -> str:
    return f"{name}/{key}" if name else str(key)


def _domains(node: Any, name: str) -> Iterator[tuple[str, Domain]]:
    if isinstance(node, _Branch):
        for key, part in node.parts.items():
            yield from _domains(part, _join(name, key))
    elif isinstance(node, Domain):
        yield name, node
        for index, option in enumerate(node.categories) if isinstance(node, Choice) else ():
            for inner in _domains(option, f"{name}[{index}]"):
                if isinstance(inner[1], Grid):
                    raise ValueError(f"{name} has a grid_search within one of its values; make it a key of its own")
                yield inner


class Space:
    """A checked `param_space`. Its `domains` are named by their keys, with nested ones joined by slashes."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        if not isinstance(given, Mapping):
            raise TypeError(f"param_space must be a dict, not {given!r}")
        self._root = _Branch(dict, {key: _compiled(value) for key, value in given.items()})
        self.domains = dict(found := list(_domains(self._root, "")))
        if len(self.domains) < len(found):
            raise ValueError("two keys of param_space have the same name once nested keys are joined with '/'")
        self._grids = {name: len(grid.categories) for name, grid in self.domains.items() if isinstance(grid, Grid)}
        self.grid_size = math.prod(self._grids.values())

    def outline(self) -> dict[str, object]:
        """Equal for spaces that the same draws fit."""
        return {name: domain.outline() for name, domain in self.domains.items()}

    def grid_point(self, number: int) -> dict[str, Any]:
        """The index into each grid for the trial with this number."""
        draws = {}
        for name, size in self._grids.items():
            number, draws[name] = divmod(number, size)
        return draws

    def config(self, draws: dict[str, Any], draw: Callable[[str], Any] | None = None) -> dict[str, Any]:
        """The config that these draws make. Those that are missing are drawn, and added to them."""
        config: dict[str, Any] = _Resolution(self._root, draws, draw).value(self._root, "")
        return config


class _Resolution:
    """Builds one trial's config, and draws each value when it is first needed."""

    def __init__(self, root: _Branch, draws: dict[str, Any], draw: Callable[[str], Any] | None) -> None:
        self._root, self._draws, self._draw = root, draws, draw
        self._open: list[str] = []

    def value(self, node: Any, name: str) -> Any:
        if isinstance(node, _Branch):
            values = {key: self.value(part, _join(name, key)) for key, part in node.parts.items()}
            return values if node.kind is dict else node.kind(values.values())
        if not isinstance(node, Domain):
            return node
        if name not in self._draws and self._draw:
            self._draws[name] = self._call(node, name) if isinstance(node, Function) else self._draw(name)
        drawn = self._draws[name]
        return (
            self.value(node.value_of(drawn), f"{name}[{drawn}]") if isinstance(node, Choice) else node.value_of(drawn)
        )

    def _call(self, node: Function, name: str) -> Any:
        if name in self._open:
            raise ValueError(f"the sample_from functions of {' and '.join(self._open)} need each other's values")
        self._open.append(name)
        value = node.function(_View(self, self._root.parts, ""))
        self._open.pop()
        if isinstance(value, Domain):
            raise TypeError(f"the sample_from function of {name} must return a value, not another space")
        return value


class _View(Mapping[Any, Any]):
    """A config whose values are drawn when they are first asked for. `spec.config.key` works too."""

    def __init__(self, resolution: _Resolution, parts: dict[Any, Any], name: str) -> None:
        self._resolution, self._parts, self._name = resolution, parts, name

    def __getitem__(self, key: Any) -> Any:
        part, name = self._parts[key], _join(self._name, key)
        if isinstance(part, _Branch) and part.kind is dict:
            return _View(self._resolution, part.parts, name)
        return self._resolution.value(part, name)

    def __getattr__(self, key: str) -> Any:
        if key in vars(self).get("_parts", ()):
            return self[key]
        if key == "config":
            return self
        raise AttributeError(f"the config has no key {key!r}")

    def __iter__(self) -> Iterator[Any]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)
