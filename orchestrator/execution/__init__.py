"""Runs packs on Ray Tune workers."""
