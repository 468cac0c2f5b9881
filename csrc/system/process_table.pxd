from libc.stdint cimport int32_t, int64_t, uint32_t

from shmvec.native.memory cimport Memory
from shmvec.native.signals cimport signal_words
from shmvec.native.wait cimport LINE, bell_t, load_acquire


cdef struct TableHeader:
    uint32_t alarms    # counts failures and deaths, to end the caller's wait early
    uint32_t stopping  # every worker is to close what it holds and exit
    uint32_t swept     # the keeper has ended every process that it answers for
    char after_hot[LINE - 12]
    double close_timeout          # for each part of a worker
    double close_bound            # for all of the closing
    uint32_t ticks                # of the keeper's clock, which stands while the job is suspended
    int64_t no_move_until         # see placement.h
    int64_t keeper_signalled[32]  # see signals.h

# A worker's processes are numbered from 1, so a request can be repeated, and a status is never
# taken for that of the process before.
cdef struct ProcessRecord:
    uint32_t restarts  # by the caller: process number `restarts` + 1 should run
    uint32_t started   # by the keeper: `pid` is this one's
    uint32_t ended     # by the keeper: `exit_code` is this one's
    uint32_t pid
    int32_t exit_code
    uint32_t note_size
    int32_t task       # by the worker: see shmvec.processes.closing
    float overran      # by the keeper: the seconds that it had when its time ran out
    int32_t overran_in  # that task
    uint32_t retired   # by the caller: this one is to close what it holds, and make way for another
    char padding[LINE - 40]


cdef class ProcessTable:
    cdef readonly object segment
    cdef Memory memory
    cdef object pipes  # open for as long as a bell may write to them
    cdef readonly Py_ssize_t workers
    cdef TableHeader* header
    cdef ProcessRecord* records  # one more than there are workers: the keeper's
    cdef uint32_t* cpus          # where each process runs: see placement.h
    cdef char* notes
    cdef signal_words* signals
    cdef bell_t caller_bell
    cdef bell_t* worker_bells    # one for every BELL_SEATS workers

    cdef void raise_alarm(self) noexcept


cdef inline bint is_retiring(const ProcessRecord* record) noexcept nogil:
    return load_acquire(<uint32_t*>&record.retired) > record.restarts
