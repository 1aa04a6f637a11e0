"""Expansion of a spec into cells, and their validation against the data."""
