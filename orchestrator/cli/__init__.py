"""The `gfsl-sweep` command. Heavy imports are inside each command, so that help is instant."""
