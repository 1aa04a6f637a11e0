"""The exception of the `cluster` package."""


class ClusterError(Exception):
    """Ray or its workers cannot continue. The message names the cause."""
