"""Times several sides in turn, so that a noisy machine disturbs them alike."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

import jfsm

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


def step_timer(generate: Callable[[int], jfsm.Generation], tokens: int = 64, scale: float = 1e3) -> Timer:
    """The time of one pass of the loop: a call of `tokens` tokens, less a call of one."""

    def step() -> float:
        results = []
        whole = seconds(lambda: results.append(generate(tokens)) or results)
        return scale * (whole - seconds(lambda: generate(1))) / (int(results[0].lengths.max()) - 1)

    return step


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


@contextlib.contextmanager
def compilations() -> Iterator[list[tuple[str, float]]]:
    """The name of each program that XLA compiles inside, and the seconds that it takes."""

    def listen(event: str, seconds: float, fun_name: str = "", **_: Any) -> None:
        if "backend_compile" in event:
            found.append((fun_name, seconds))

    found: list[tuple[str, float]] = []
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
