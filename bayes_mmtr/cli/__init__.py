"""This module defines the entry point of `bayes-mmtr`, its exit codes and its warning output."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from functools import partial

from bayes_mmtr.cli.arguments import build_parser

EXIT_FAILURE, EXIT_INVALID_INPUT, EXIT_INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code. If `argv` is None, an interrupt terminates the process immediately."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    args = build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = partial(_print_warning_once, set())
            # The import takes seconds, so it is deferred to keep --help and usage errors fast.
            from bayes_mmtr.cli import commands

            getattr(commands, f"run_{args.command}")(args)
            sys.stdout.flush()
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr, flush=True)
        if argv is None:
            # Worker threads may still be inside XLA, which aborts if Python finalizes while they run.
            os._exit(EXIT_INTERRUPTED)
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Redirect stdout so that the flush at exit does not raise.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_FAILURE
    except OSError as error:
        _print_message("error", f"{error.filename}: {error.strerror}." if error.filename else error)
        return (
            EXIT_INVALID_INPUT
            if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError)
            else EXIT_FAILURE
        )
    except MemoryError as error:
        _print_message("error", str(error) or "Out of memory.")
        return EXIT_FAILURE
    except ValueError as error:
        _print_message("error", error)
        return EXIT_INVALID_INPUT
    return 0


def _print_message(severity: str, message: object) -> None:
    print(f"{severity}: {' '.join(str(message).splitlines())}", file=sys.stderr)


def _print_warning_once(printed_messages: set[str], message: Warning | str, *_: object, **__: object) -> None:
    """Print each distinct warning once."""
    if (text := str(message)) not in printed_messages:
        printed_messages.add(text)
        _print_message("notice", text)
