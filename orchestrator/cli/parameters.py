"""The click classes, parameter types, options and shell completions that commands share."""

import glob
import re
from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from gfsl.errors import create_unknown_name_error
from orchestrator.devices import DEVICE_NAMES
from orchestrator.paths import parse_location, parse_path
from search_spaces.presets import PRESET_PATHS

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Command(click.Command):
    """A command that does not take one option as the value of another.

    Click would read `--out --dry-run` as a real launch into the directory `--dry-run`.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = (option for option in self.params if isinstance(option, click.Option))
        value_options = {name for option in options if not option.is_flag for name in option.opts}
        for name, value in () if ctx.resilient_parsing else zip_longest(args, args[1:]):
            if name in value_options and (value is None or re.match(r"--?[a-z]", value)):
                raise click.UsageError(f"Option {name!r} requires a value.", ctx)
        return super().parse_args(ctx, args)


class Group(click.Group):
    """A group that lists its commands in the order of definition, and suggests close names."""

    command_class = Command

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands and not ctx.resilient_parsing:
            kind = f"{self.name} command" if ctx.parent else "command"
            raise create_unknown_name_error(kind, cmd_name, self.commands)
        return self.commands.get(cmd_name)


class _PathType(click.Path):
    """Completes like `click.Path`. The operation that uses the path validates it."""

    def __init__(self, parse: Callable[[str], Any], *, is_directory: bool) -> None:
        super().__init__(file_okay=not is_directory, dir_okay=is_directory)
        self.name, self._parse = "dir" if is_directory else "file", parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return self._parse(value) if isinstance(value, str) else value


FILE = _PathType(parse_path, is_directory=False)
FILE_NAME = _PathType(str, is_directory=False)
DIRECTORY = _PathType(parse_path, is_directory=True)
LOCATION = _PathType(parse_location, is_directory=True)  # A directory or a URI.

data_root_option = click.option(
    "--data-root",
    type=DIRECTORY,
    help="The directory of the data sets, which is only read.  [default: $GFSL_DATA]",
)
device_option = click.option(
    "--device",
    type=click.Choice(DEVICE_NAMES, case_sensitive=False),
    default="auto",
    show_default=True,
    help="auto uses the GPUs if torch can run on them.",
)
plugin_option = click.option(
    "--plugin",
    "plugins",
    type=FILE_NAME,
    multiple=True,
    help="Load the methods of this Python file. May be repeated.",
)
overrides_argument = click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1)
sweep_argument = click.argument("location", metavar="DIR", type=LOCATION)


def create_format_option(*format_names: str) -> Callable[[_Function], _Function]:
    """Return the option `--format`, whose choices are `table` and `format_names`."""
    return click.option(
        "--format",
        "format_name",
        type=click.Choice(["table", *format_names], case_sensitive=False),
        default="table",
        show_default=True,
        help="The output format.",
    )


def complete_spec(_: click.Context, __: click.Parameter, prefix: str) -> list[CompletionItem]:
    return _complete_name_or_path(PRESET_PATHS, prefix)


def complete_dataset(_: click.Context, __: click.Parameter, prefix: str) -> list[CompletionItem]:
    from gfsl.data.catalog import DATASETS

    return _complete_name_or_path(DATASETS, prefix)


def complete_dataset_list(_: click.Context, __: click.Parameter, text: str) -> list[str]:
    """Complete the last name of a comma-separated list."""
    from gfsl.data.catalog import DATASETS

    head, separator, prefix = text.rpartition(",")
    return [head + separator + name for name in DATASETS if name.startswith(prefix)]


def complete_method(_: click.Context, __: click.Parameter, prefix: str) -> list[str]:
    """Complete a built-in method, or after a slash its variant. No plugin is loaded."""
    from orchestrator.spec.plugins import load_plugins

    registry = load_plugins(())
    names = list(registry.methods)
    if "/" in prefix:
        variants = registry.variants
        names = [f"{name}/{variant}" for name in variants for variant in variants[name]]
    return [name for name in names if name.startswith(prefix)]


def _complete_name_or_path(names: Iterable[str], prefix: str) -> list[CompletionItem]:
    if not (matches := [name for name in names if name.startswith(prefix)]):
        return [CompletionItem(prefix, type="file")]
    # Bash completes files itself only if it gets no other candidate.
    file_names = glob.glob(f"{glob.escape(prefix)}*")  # noqa: PTH207 (it skips hidden files)
    return [CompletionItem(name) for name in sorted({*matches, *file_names})]
