"""The work behind `jfsm.lm_eval`, on token ids. Nothing here imports the harness."""
