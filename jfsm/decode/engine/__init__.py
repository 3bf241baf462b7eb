"""The part of a call that runs on the device: it reads the prompts, and runs the decoding loop.

Start at `driver.py`, which runs a plan. `loop.py` is the usual loop, `passes.py` one pass of the model, and
`step.py` the work on the logits that every loop shares. `drafts.py` is the way into speculative decoding.
"""
