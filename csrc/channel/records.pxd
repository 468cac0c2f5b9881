from libc.stdint cimport int32_t, uint8_t, uint32_t

from shmvec.native.queues cimport CommandQueues


cdef extern from "Python.h":
    void* PyList_GET_ITEM(list items, Py_ssize_t place)
    Py_ssize_t PyLong_AsSsize_t(void* number)

#   IDLE --send--> BUSY --reply--> READY --take or cancel--> IDLE
#    |              | |
#    |              |  \--error--> FAILED --settle--> BUSY again, or GIVEN_UP --take--> IDLE
#    |               \---cancel--> CANCELLED --reply or death--> IDLE
#     \--become a spare--> PREPARING --reply or death--> IDLE
#
# When a worker dies, its envs are settled straight from BUSY, without passing through FAILED.
# An env that is READY or GIVEN_UP has an outcome, which is waiting to be taken. In the first three
# states nobody waits for an outcome, and in the others the env is *pending*.
cdef enum State:
    IDLE, CANCELLED, PREPARING, BUSY, READY, FAILED, GIVEN_UP, STATES

# How far an env's episode has got.
cdef enum Age:
    NEVER_RESET, AT_START, UNDER_WAY

cdef struct EnvRecord:
    uint8_t state
    uint8_t op
    uint8_t ended       # the env's episode has ended
    uint8_t broken      # a step or reset of it has failed or was dropped, and no reset has followed
    uint8_t restarting  # it has been restarted, and not been reset since
    # The env's worker died, and the env cannot go on. Its steps fail until it is reset. Unless it
    # is `restarting`, all its other commands fail too.
    uint8_t refused
    uint8_t age
    uint8_t valid       # its row's result that was taken last is a real transition
    uint8_t in_area     # its command's observation goes into the rollout
    uint8_t has_plan    # its command carries a plan
    uint8_t backup      # the slot with its row's last good observation; 0 if there is none
    uint32_t target     # the row of the slot or the rollout that this observation goes into
    int32_t row         # the row that points at this env
    int32_t worker
    int32_t previous, next  # in the list of READY envs, which is in order of arrival


cdef class EnvRecords:
    cdef readonly Py_ssize_t rows
    cdef Py_ssize_t envs
    cdef int32_t* env_at     # by row, and then by spare row
    # By row: where it starts in a batch. That is its own number, unless the envs are batched.
    cdef int32_t* firsts
    cdef readonly list sizes  # by row: the size of its batched env; None for single envs
    cdef EnvRecord* records  # one for each env, then one as the head of the READY list
    cdef Py_ssize_t counts[<int>STATES]
    cdef dict errors         # by env: the Outcome of each that is GIVEN_UP, in order of arrival
    cdef CommandQueues queues  # None once the table is closed
    cdef str closed_because
    cdef readonly bint is_rolling
    cdef readonly object carry  # None unless steps are carried between rollouts: see rollout.pyx

    cdef int set_sizes(self, list sizes) except -1
    cdef list checked(self, list rows)
    cdef int refuse_out_of_turn(self, bint is_step) except -1
    cdef int raise_closed(self) except -1


cdef inline CommandQueues open_queues(EnvRecords self):
    if self.queues is None:
        self.raise_closed()
    return self.queues


cdef inline Py_ssize_t count_of(EnvRecords self, list rows) noexcept:
    """How many rows `rows` names. Here and in all verbs, None stands for the rows of a batch."""
    return self.rows if rows is None else len(rows)


cdef inline Py_ssize_t env_in(EnvRecords self, list rows, Py_ssize_t place) noexcept:
    """The env of the row at `place` in `rows`, which have been `checked`."""
    return self.env_at[place if rows is None else PyLong_AsSsize_t(PyList_GET_ITEM(rows, place))]


cdef inline Py_ssize_t size_of(EnvRecords self, Py_ssize_t row) noexcept:
    """How many rows of a batch the row stands for."""
    return self.firsts[row + 1] - self.firsts[row]


cdef inline Py_ssize_t partner(EnvRecords self, Py_ssize_t env) noexcept:
    """The other env of the same row, or without spares the env itself."""
    return (env + self.rows) % self.envs


cdef inline bint is_pending(const EnvRecord* record) noexcept:
    return record.state >= BUSY


cdef inline Py_ssize_t outstanding(EnvRecords self) noexcept:
    """How many envs are pending."""
    return (self.envs - self.counts[<int>IDLE] - self.counts[<int>CANCELLED]
            - self.counts[<int>PREPARING])


cdef inline void move(EnvRecords self, Py_ssize_t env, State state) noexcept:
    """Changes an env's state, and updates the counts and the READY list. Nothing else does so."""
    cdef EnvRecord* record = self.records + env
    cdef EnvRecord* head = self.records + self.envs
    if record.state == READY:
        self.records[record.previous].next = record.next
        self.records[record.next].previous = record.previous
    if state == READY:
        record.previous, record.next = head.previous, self.envs
        self.records[head.previous].next = env
        head.previous = env
    self.counts[record.state] -= 1
    self.counts[<int>state] += 1
    record.state = state


cdef inline void exchange(EnvRecords self, Py_ssize_t env) noexcept:
    """Points the env's row at its partner, and the other way round. Nothing else moves a row."""
    cdef Py_ssize_t other = partner(self, env)
    cdef EnvRecord* first = self.records + env
    cdef EnvRecord* second = self.records + other
    first.row, second.row = second.row, first.row
    first.backup, second.backup = second.backup, first.backup
    first.valid, second.valid = second.valid, first.valid
    self.env_at[first.row], self.env_at[second.row] = env, other
