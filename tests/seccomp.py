"""Has the kernel itself intercept a system call, for this process and all of its descendants."""

import ctypes
import platform
import struct

FAIL, TRAP, _ALLOW = 0x50000, 0x30000, 0x7FFF0000  # FAIL takes an errno; TRAP sends SIGSYS
_NUMBERS = {
    "x86_64": {"prctl": 157, "memfd_create": 319, "sched_setaffinity": 203},
    "aarch64": {"prctl": 167, "memfd_create": 279, "sched_setaffinity": 122},
}


def intercept(name, action, first_argument=None):
    load, jump_if_equal, answer = 0x20, 0x15, 0x06
    conditions = {0: _NUMBERS[platform.machine()][name]}  # by offset in struct seccomp_data
    if first_argument is not None:
        conditions[16] = first_argument
    rules = []
    for offset, value in conditions.items():
        rules += [(load, 0, 0, offset), (jump_if_equal, 1, 0, value), (answer, 0, 0, _ALLOW)]
    rules.append((answer, 0, 0, action))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    no_new_privileges, set_seccomp, as_filter = 38, 22, 2
    assert prctl(no_new_privileges, word(1), word(0), word(0), word(0)) == 0
    assert prctl(set_seccomp, word(as_filter), program, word(0), word(0)) == 0
