"""Prints comparisons, and gives them the form in which they are saved."""

import importlib.metadata
import os
import platform
from typing import Any

import jax
import numpy as np

from bench.timing import Comparison
from jfsm.models.kernels import library

_PACKAGES = {"jax", "flax", "torch", "transformers", "xgrammar", "llguidance", "outlines_core"}


def show(comparison: Comparison) -> dict[str, Any]:
    print(comparison.title)
    first = np.array(next(iter(comparison.samples.values())))
    sides = {}
    for name, samples in comparison.samples.items():
        low, median, high = np.percentile(samples, [25, 50, 75])
        ratio = np.median(samples / first)
        figures = {"median": median, "q1": low, "q3": high, "ratio": ratio}
        sides[name] = {key: float(f"{value:.4g}") for key, value in figures.items()}
        print(f"  {name:<34}{median:>11,.5g} {comparison.unit} ({low:,.4g} to {high:,.4g})  ×{ratio:.4g}")
    print(end="", flush=True)
    return {"title": comparison.title, "unit": comparison.unit, "samples": len(first), "sides": sides}


def machine() -> dict[str, Any]:
    installed = {
        each.name.lower().replace("-", "_"): each.version for each in importlib.metadata.distributions()
    }
    return {
        "device": jax.devices()[0].device_kind,
        "kernels": library.chip(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        **{name: installed[name] for name in sorted(_PACKAGES & set(installed))},
    }
