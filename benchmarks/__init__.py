"""Measurements that are too slow or too machine-dependent to be tests. Run each with `python -m`."""
