"""The entry point: runs a command, and converts exceptions to messages and exit codes."""

import io
import os
import signal
import sys
from collections.abc import Callable, Sequence

import click
from click.shell_completion import shell_complete

from cluster.errors import ClusterError
from gfsl.errors import InputError
from orchestrator import RELEASE
from orchestrator.cli import catalog, cluster, launch, models, results
from orchestrator.cli.parameters import Group

_PROGRAM_NAME = "gfsl-sweep"
_COMPLETION_VARIABLE = "_GFSL_SWEEP_COMPLETE"


@click.group(
    cls=Group,
    commands=[
        launch.launch,
        *catalog.COMMANDS,
        *results.COMMANDS,
        *models.COMMANDS,
        *cluster.COMMANDS,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(RELEASE, message="%(prog)s %(version)s")
def cli() -> None:
    """Hyperparameter sweeps for graph few-shot learning."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, by default `sys.argv[1:]`, and return its exit code."""
    if instruction := os.environ.get(_COMPLETION_VARIABLE):
        return shell_complete(cli, {}, _PROGRAM_NAME, _COMPLETION_VARIABLE, instruction)
    return run_with_exit_code(lambda: _invoke(sys.argv[1:] if argv is None else list(argv)))


def _invoke(arguments: list[str]) -> int:
    # `cli.main` would exit with 1 on both an interrupt and a broken pipe.
    try:
        with cli.make_context(_PROGRAM_NAME, arguments) as context:
            return int(cli.invoke(context) or 0)
    except click.exceptions.Exit as request:  # After --help or --version.
        return request.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        command_path = error.ctx.command_path if error.ctx else _PROGRAM_NAME
        _print_error(error.format_message(), f"See `{command_path} --help`.")
        return 2


def run_with_exit_code(command: Callable[[], int]) -> int:
    """Return the exit code of `command`, or print its error and return the code for that."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every encoding has σ and ±.
    try:
        exit_code = command()
        sys.stdout.flush()
        return exit_code
    except BrokenPipeError:  # As under `| head`. Python flushes stdout again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (InputError, ClusterError, OSError) as error:
        _print_error(str(error), *getattr(error, "__notes__", ()))
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _print_error(message: str, *notes: str) -> None:
    print(f"{_PROGRAM_NAME}: error: {message}", *notes, sep="\n", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
