"""One call at a time: what is pending, and the whole of a step without a Python frame.

Ctrl-C only takes effect where Python code runs or a wait checks for it, so the state kept here
always matches what was sent. A signal handler may close the engine at those same places, so each
method holds its own reference to what it is using.
"""
import multiprocessing

from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError

cimport cython
from libc.math cimport INFINITY

from shmvec.native.replies cimport Collector
from shmvec.native.env_table cimport Dispatcher


@cython.final
cdef class Lockstep:
    cdef object engine
    cdef Dispatcher dispatcher
    cdef Collector collector
    cdef bint merge
    cdef readonly str pending   # the call whose result has not been returned
    cdef Py_ssize_t expected    # replies to it
    cdef bint announced         # the user knows that it is pending, so a reset may not discard it
    cdef readonly object observations

    def __init__(self, engine, bint merge):
        self.engine = engine
        self.dispatcher = engine.dispatcher
        self.collector = engine.collector
        self.merge = merge

    def step(self, actions):
        self.send_steps(actions)
        return self.collect("step", None)

    cpdef send_steps(self, actions):
        cdef Dispatcher dispatcher = self.begin("step")
        dispatcher.send_steps(actions)
        self.expected = dispatcher.envs
        self.pending = "step"
        self.announced = True

    def send(self, str name, bint announce, send, *arguments):
        """Starts the call `name` with `send(*arguments)`."""
        cdef Dispatcher dispatcher = self.begin(name)
        send(*arguments)
        self.expected = dispatcher.outstanding()
        self.pending = name
        self.announced = announce

    cpdef collect(self, str name, timeout):
        cdef Collector collector = self.collector
        self.wait(name, timeout)
        result = collector.batch(None, self.merge)
        self.observations = result[0]
        return result

    cpdef wait(self, str name, timeout):
        if self.pending != name:
            self.engine.check_open()
            raise NoAsyncCallError(f"{name}_wait() needs a call to {name}_async() first", name)
        self.announced = False
        cdef Dispatcher dispatcher = self.dispatcher
        cdef Py_ssize_t envs = self.expected
        try:
            done = ((timeout is None and dispatcher.wait(envs, INFINITY))
                    or self.engine.wait(envs, timeout))
        except BaseException:
            if dispatcher.outstanding() < envs:  # the call can never complete
                self.pending = None
            raise
        if not done:
            self.announced = True
            raise multiprocessing.TimeoutError(
                f"{name}_wait() timed out after {timeout} s; the call is still pending")
        self.pending = None

    def retire(self):
        """Lets go of the shared memory. Any call then raises the engine's reason."""
        self.dispatcher = self.collector = self.observations = self.pending = None

    cdef Dispatcher begin(self, str name):
        cdef Dispatcher dispatcher = self.dispatcher
        if dispatcher is None:
            self.engine.check_open()
        if self.pending is not None and (self.announced or name != "reset"):
            raise AlreadyPendingCallError(
                f"cannot start {name}: a call to {self.pending} is still pending", self.pending)
        self.pending = None
        self.announced = False
        if dispatcher.outstanding():  # left over from a call that failed or was interrupted
            self.engine.discard()
        return dispatcher
