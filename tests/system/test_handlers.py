"""The signal handlers that are written in C call nothing that could deadlock there."""

import subprocess
from pathlib import Path

import pytest

import shmvec.native

# From the list in POSIX's "Signal Actions", and what the compiler and the C library add to them.
SAFE = {"clock_gettime", "getpid", "poll", "raise", "read", "signal"}
IMPLIED = {"errno_location", "error", "stack_chk_fail", "GLOBAL_OFFSET_TABLE"}


@pytest.mark.linux("these names in its C library")
def test_handlers_are_async_signal_safe(tmp_path):
    source, compiled = tmp_path / "handlers.c", tmp_path / "handlers.o"
    source.write_text('#include "signals.h"\nvoid *handlers[] = {on_job_signal, on_crash};\n')
    include = Path(shmvec.native.__file__).parent
    subprocess.run(["cc", "-c", "-I", include, source, "-o", compiled], check=True)
    lines = subprocess.check_output(["nm", "-u", compiled], text=True).splitlines()
    assert {line.split()[-1].strip("_") for line in lines} - IMPLIED == SAFE
