"""The sections of `scripts/benchmark.py`. Each has `run(rounds)`, which yields comparisons."""
