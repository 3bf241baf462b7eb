"""Times several sides in turn, so that a noisy machine disturbs them alike."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

Timer = Callable[[], float]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Samples of one quantity for each side. Ratios are taken against the first side, round by round."""

    title: str
    unit: str
    samples: dict[str, list[float]]


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def timer(function: Callable[[], Any], scale: float = 1e3) -> Timer:
    return lambda: scale * seconds(function)


def rate(generate: Callable[[], int]) -> Timer:
    """Tokens a second, for a function that returns how many it made."""

    def tokens_a_second() -> float:
        start = time.perf_counter()
        return generate() / (time.perf_counter() - start)

    return tokens_a_second


def warm_together(sides: Iterable[Timer]) -> None:
    """Runs each side once, all at the same time, since XLA compiles a program on one core."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda side: side(), sides))


def compare(title: str, unit: str, sides: Mapping[str, Timer], rounds: int, warm: bool = True) -> Comparison:
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for side in sides.values() if warm else ():
        side()
    for round_ in range(rounds):
        for name in list(sides)[:: -1 if round_ % 2 else 1]:
            samples[name].append(sides[name]())
    return Comparison(title, unit, samples)
