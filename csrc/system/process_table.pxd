from libc.stdint cimport int32_t, int64_t, uint32_t

from shmvec.native.memory cimport Memory
from shmvec.native.signals cimport signal_words
from shmvec.native.wait cimport LINE, bell_t, load_acquire


cdef struct TableHeader:
    uint32_t alarms    # counts failures and deaths, to end the caller's wait early
    uint32_t stopping  # every worker is to close what it holds and exit
    uint32_t swept     # the keeper has ended every process that it answers for
    char after_hot[LINE - 12]
    double close_timeout          # seconds for each task of a closing worker
    double close_bound            # seconds for the whole shutdown
    uint32_t ticks                # the keeper's clock; it stops while the job is suspended
    int64_t no_move_until         # a time before which no worker changes CPU: see placement.h
    int64_t keeper_signalled[32]  # when the keeper last got each signal: see signals.h

# The status of one worker's process. A restart gives the worker a new process, and its processes
# are numbered from 1. The fields hold these numbers rather than flags. So repeating a request does
# no harm, and the status of an earlier process is never taken for that of the present one.
cdef struct ProcessRecord:
    uint32_t restarts  # by the caller: process number `restarts` + 1 should run
    uint32_t started   # by the keeper: the number of the process that `pid` belongs to
    uint32_t ended     # by the keeper: the number of the process that `exit_code` belongs to
    uint32_t pid
    int32_t exit_code
    uint32_t note_size
    int32_t task       # by the worker: what it is doing to close; see shmvec.processes.closing
    float overran      # by the keeper: the limit in seconds that the worker overran, or 0
    int32_t overran_in  # by the keeper: the task in which the worker overran the limit
    # By the caller: the number of a process that is to close what it holds and exit, so that
    # another can take its place.
    uint32_t retired
    float call_timeout  # by the caller: a limit on the call that is under way at the stop, or 0
    # By the caller: 0, or 1 + the snapshot that the process after the `retired` one is a copy of.
    uint32_t source
    # By the keeper, and cleared by the worker: a Refusal, whose reason is the worker's note.
    uint32_t refusal
    char padding[LINE - 52]

# Whether the keeper has failed one of the env's file calls: see snapshots/warden.py.
cdef enum Refusal:
    NOT_REFUSED
    REFUSED_A_TRY  # the env may well do without, so this only explains an error of its own
    REFUSED

# A snapshot's process: see shmvec/processes/posix/snapshots. The record is free when its first two
# fields are 0.
cdef struct SnapshotRecord:
    uint32_t is_wanted  # by the caller
    uint32_t pid        # by the snapshot, and cleared by the keeper when it has reaped that
    uint32_t request    # by the keeper: 1 + the worker that needs a copy; cleared by the snapshot
    uint32_t answer     # by the snapshot: the copy's pid, or -1; cleared by the keeper


cdef class ProcessTable:
    cdef readonly object segment
    cdef Memory memory
    cdef object pipes  # kept so that they stay open while a bell may write to them
    cdef readonly Py_ssize_t workers
    cdef TableHeader* header
    cdef ProcessRecord* records  # one for each worker, then one for the keeper
    cdef uint32_t* cpus          # where each process runs: see placement.h
    cdef char* notes
    cdef signal_words* signals
    cdef SnapshotRecord* snapshot_records
    cdef bell_t caller_bell
    cdef bell_t* worker_bells    # one for every BELL_SEATS workers

    cdef void raise_alarm(self) noexcept


cdef inline bint is_retiring(const ProcessRecord* record) noexcept nogil:
    return load_acquire(<uint32_t*>&record.retired) > record.restarts
