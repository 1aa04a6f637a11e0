"""Starts, connects to and monitors Ray clusters. Imports nothing from the learning library."""
