import os
import subprocess
import sys

import jax
import numpy as np
from flax import nnx
from tunix.rl.rl_cluster import Role

from tests.tunix import toys
from tests.tunix.test_learners import engine_for, history, ratio_errors, train


def on_four_devices():
    devices = jax.devices()
    trainer, sampler = toys.mesh_on(devices[:2], (2, 1)), toys.mesh_on(devices[2:], (1, 2))
    meshes = dict.fromkeys(Role, trainer) | {Role.ROLLOUT: sampler}
    engine = engine_for(toys.tiny(), toys.tiny(), steps=3, meshes=meshes)
    train(engine)
    assert ratio_errors(engine).max() < 1e-4
    assert abs(history(engine, "kl")[-1]) > 1e-4
    held, trained = (
        jax.tree.leaves(nnx.state(x)) for x in (engine.rollout.model(), engine.actor_trainer.model)
    )
    for ours, theirs in zip(held, trained, strict=True):
        assert (ours.sharding.mesh, theirs.sharding.mesh) == (sampler, trainer)
        np.testing.assert_array_equal(ours, theirs)
    assert not all(leaf.is_fully_replicated for leaf in held)


def test_a_rollout_on_devices_of_its_own_follows_a_sharded_trainer():
    program = f"from {__name__} import on_four_devices; on_four_devices()"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
