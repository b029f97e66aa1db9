"""The time of whole training steps, run as `python -m benchmarks.speed`."""
