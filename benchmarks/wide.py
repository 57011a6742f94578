"""Measure how `synthesize` grows with the columns of a patient table, with one epoch and the report.

Usage: wide.py [COLUMN_COUNT...]      250 and 2,000 by default
"""

import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from measuring import print_header, print_row, time_command

PATIENT_COUNT = 300
PRIVACY_EXIT_CODE = 3


def get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main():
    print_header("Columns", "CPU time", "Ratio to the previous row", "Peak memory", "Tables")
    previous_seconds = None
    for column_count in map(int, sys.argv[1:] or [250, 2000]):
        values = np.random.default_rng(0).integers(1, 100, (column_count, PATIENT_COUNT))
        columns = {"patient_id": np.arange(PATIENT_COUNT)} | {f"m{index}x": row for index, row in enumerate(values)}
        with tempfile.TemporaryDirectory() as directory:
            input_path, start_seconds = Path(directory, "patients.csv"), get_child_cpu_seconds()
            pl.DataFrame(columns).write_csv(input_path)
            arguments = "synthesize", input_path, "-o", Path(directory, "out"), "--epochs", 1, "--seed", 1
            _, peak_memory, output = time_command(
                sys.executable, "-m", "ehrsatz", *arguments, allowed_exit_codes=(0, PRIVACY_EXIT_CODE)
            )
        seconds = get_child_cpu_seconds() - start_seconds
        ratio = f"{seconds / previous_seconds:.1f}" if previous_seconds else ""
        tables = "withheld" if "withheld" in output else "written"
        print_row(f"{column_count:,}", f"{seconds:.0f} s", ratio, f"{peak_memory:.2f} GB", tables)
        previous_seconds = seconds


if __name__ == "__main__":
    main()
