"""Presets: spec files that are bundled with the package and launched by name."""

from pathlib import Path

PRESET_PATHS = {path.stem: path for path in sorted(Path(__file__).parent.glob("sweeps/*.yaml"))}


def read_preset_description(name: str) -> str:
    """Return the comment on the first line of the preset's file."""
    return PRESET_PATHS[name].read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
