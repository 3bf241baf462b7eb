"""Reads and checks the arguments of a call, and plans how to run it, on the host.

`options.py` declares the options, `call.py` turns the arguments into a `Request`, and `plan.py` turns that
into a `Plan` for the engine. `replaying.py` and `packing.py` read the arguments of `score` and `score_turns`.
"""
