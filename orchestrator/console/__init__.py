"""Terminal output that the command line and `gfsl_sweep.launch` share."""
