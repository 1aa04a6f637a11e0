"""Default search spaces, variants, presets and published results. Declarations only."""
