"""Whether a step's time follows the experts that it chooses, or all that there are."""

from collections.abc import Iterator

from bench import subjects
from bench.step import loop_timer
from bench.timing import Comparison, compare


def run(rounds: int) -> Iterator[Comparison]:
    shape = subjects.QWEN3_MOE_SHAPE | {"num_hidden_layers": 2, "vocab_size": 4096}
    chosen = shape["num_experts_per_tok"]
    changes = {
        f"{chosen} of {shape['num_experts']}": {},
        "one MLP as large as the chosen": {
            "model_type": "qwen3",
            "intermediate_size": chosen * shape["moe_intermediate_size"],
        },
    }
    models = {name: subjects.random_params(shape | change) for name, change in changes.items()}
    sides = {name: loop_timer(params, None, [[1]], steps=3) for name, params in models.items()}
    yield compare("A step of two layers of Qwen3-30B-A3B's shape, batch 1", "ms", sides, 4 * rounds)
