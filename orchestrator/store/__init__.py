"""The output directory: the only record of a sweep. Nothing here imports torch or Ray."""
