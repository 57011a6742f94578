"""Timing and Markdown table utilities shared by the benchmarks."""

import os
import subprocess
import sys
import time


def time_call(function):
    """Call `function` and return the elapsed seconds and its result."""
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def time_command(*command, allowed_exit_codes=(0,)):
    """Run `command` and return the elapsed seconds, the peak memory in GiB and the combined stdout and stderr."""
    start_time, arguments = time.perf_counter(), list(map(str, command))
    process = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in allowed_exit_codes:
        raise SystemExit(f"Failed: {' '.join(arguments)}\n{output[-2000:]}")
    return time.perf_counter() - start_time, usage.ru_maxrss / 2**20, output


def time_cli(*arguments):
    """Run the ehrsatz CLI and return the elapsed seconds and the peak memory in GiB."""
    return time_command(sys.executable, "-m", "ehrsatz", *arguments)[:2]


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*column_names):
    print_row(*column_names)
    print_row(*["---"] * len(column_names))
