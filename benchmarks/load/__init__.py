"""The parts of `benchmarks/fleet_load.py`."""
