"""The `ehrsatz` command: argument parsing and console output over the Python API."""

import atexit
import gc
import io
import logging
import signal
import sys

from ehrsatz.cli.commands import app
from ehrsatz.core.messages import InputError, PrivacyError, log


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from ehrsatz.core.progress import console  # prints above an active progress bar

        console.print(f"Note: {record.getMessage()}")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal's encoding may not cover a column name
        sys.stdout.reconfigure(errors="backslashreplace")
    log.addHandler(_ConsoleHandler())
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that partial output is deleted
    gc.set_threshold(20_000)  # imports allocate many objects and no garbage
    atexit.register(gc.freeze)  # the collections at shutdown would traverse all of them
    try:
        app(prog_name="ehrsatz")
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except PrivacyError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(3)
    except OSError as error:  # on a path other than the input or output, such as the Numba cache directory
        print(f"Error: {error}. Check the free disk space and permissions there.", file=sys.stderr)
        sys.exit(2)
    except MemoryError:
        print("Error: ran out of memory. Nothing was written. Use fewer patients or a larger machine.", file=sys.stderr)
        sys.exit(2)
