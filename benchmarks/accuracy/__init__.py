"""The sweeps of docs/results.md, and the script that prints its tables."""
