"""The parts of `jfsm.lm_eval` that work on token ids. Nothing here imports the harness."""
