"""One of two processes that share a mesh. It prints the texts that it reads, as JSON."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

address, rank, folder, pattern, ids, saved = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)
jax.distributed.initialize(
    address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
)

import jfsm  # noqa: E402

# The weights are split across the processes, so neither could run the model alone.
mesh = jax.make_mesh((2, 2), ("model", "data"))
params, fsm, ids = jfsm.load(folder, mesh=mesh), jfsm.regex(pattern), np.array(json.loads(ids), np.int32)
assert not jax.tree.leaves(params)[0].is_fully_replicated
sharded = jax.make_array_from_callback(
    ids.shape, NamedSharding(mesh, PartitionSpec("model")), ids.__getitem__
)
texts = {
    "eager": jfsm.generate(params, fsm, sharded, max_tokens=12).text,
    "stream": list(map("".join, zip(*jfsm.stream(params, fsm, ids, max_tokens=12), strict=True))),
}
jfsm.save(params, saved, max_shard_bytes=20_000)
with pytest.raises(jfsm.Error, match="could not write" if int(rank) else "holds something else"):
    jfsm.save(params, Path(saved).parent)
print(json.dumps(texts))
