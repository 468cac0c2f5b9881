"""Makes a PettingZoo ParallelEnv look like one env, by taking its per-agent dicts apart.

The agents' rewards and flags make up the "status": a pair of arrays, each with a column for each
agent. The status travels in the observation, under the key None. So it is there after a reset, is
sent again whenever the observation is repeated, and is kept for a restart.

The step's own `terminated` means that no agent is left. The step's info has each agent's info under
the agent's position, unless that agent's info is empty.

An env's dicts may have keys that are not agents, such as "common" or "__all__". In the infos, such
entries travel in a dict under the key None. In the other dicts they have no space or column, and
are left out.
"""
from collections.abc import Mapping

import numpy as np
from gymnasium.error import ResetNeeded

from shmvec.errors import ResultError

cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_GetItemWithError, PyDict_Size
from cpython.float cimport PyFloat_AS_DOUBLE, PyFloat_Check
from cpython.object cimport PyObject
from libc.string cimport memset

from shmvec.native.arrays cimport new_view
from shmvec.native.codec cimport Codec
from shmvec.native.leaf cimport Leaf

cnp.import_array()


cpdef enum Flag:  # the rows of the status's array of flags
    TERMINATED, TRUNCATED, PRESENT, ALIVE

cdef Leaf REWARD = Leaf("the reward", np.float64, ()), FLAG = Leaf("a flag", np.float64, ())


cdef class AgentDicts:
    """Adapts a ParallelEnv so that an observation is a dict with an entry for every agent.

    An absent agent's entry is zeros. An action is a tuple with an item for each agent.
    """
    cdef readonly object env
    cdef Py_ssize_t count
    cdef Py_ssize_t last_place  # the position that `place_of` found last
    # These two tuples of names are equal. `agents` has the env's own objects and `keys` has the
    # codec's, so that lookups on either side only compare addresses.
    cdef tuple agents, keys
    cdef tuple blanks, status
    cdef dict places, by_key
    cdef list live, seen
    cdef list acting  # the agents that were live before the last step
    cdef double* rewards
    cdef char* flags

    def __init__(self, env, layout):
        """`layout` is that of a Dict with every agent's observation."""
        cdef dict blanks = blank_row(layout)
        self.env = env
        self.keys, self.blanks, self.count = tuple(blanks), tuple(blanks.values()), len(blanks)
        self.agents = tuple(layout.root.children)
        self.places = {agent: place for place, agent in enumerate(self.agents)}
        self.status = np.zeros(self.count), np.zeros((ALIVE + 1, self.count), bool)
        self.rewards = <double*>cnp.PyArray_DATA(self.status[0])
        self.flags = cnp.PyArray_BYTES(self.status[1])
        self.by_key = {**blanks, None: self.status}
        self.live = []

    def reset(self, *, seed=None, options=None):
        result = self.env.reset(seed=seed, options=options)
        observations, infos = self.dicts_of(result, 2, "reset()")
        self.live = []
        self.take_observations(observations)
        return self.observation(True), self.by_place(infos)

    def step(self, actions):
        if self.seen is None:
            raise ResetNeeded("reset() must be called before step()")
        result = self.env.step(self.live_actions(actions))
        observations, rewards, terminations, truncations, infos = self.dicts_of(result, 5, "step()")
        self.take_observations(observations)
        self.take_numbers(rewards, -1, "a reward")
        self.take_numbers(terminations, TERMINATED, "a termination")
        self.take_numbers(truncations, TRUNCATED, "a truncation")
        if self.all_flagged():  # some envs leave `agents` as it is when the episode ends
            self.live = []
            memset(self.flags + <int>ALIVE * self.count, 0, self.count)
        return self.observation(False), 0.0, not self.live, False, self.by_place(infos)

    cdef dict live_actions(self, actions):
        return {agent: actions[self.place_of(agent)] for agent in self.live}

    cdef observation(self, bint first):
        cdef Py_ssize_t place
        for place in range(self.count):
            self.by_key[self.keys[place]] = self.seen[place]
        return self.by_key

    cdef bint all_flagged(self) noexcept:
        cdef Py_ssize_t place, count = self.count
        for place in range(count):
            if (self.flags[<int>ALIVE * count + place]
                    and not (self.flags[place] or self.flags[count + place])):
                return False
        return True

    cdef list dicts_of(self, result, Py_ssize_t length, str method):
        cdef list parts
        cdef Py_ssize_t position
        if isinstance(result, (tuple, list)) and len(result) == length:
            parts = list(result)
            for position in range(length):
                if type(parts[position]) is not dict:
                    if not isinstance(parts[position], Mapping):
                        break
                    parts[position] = dict(parts[position])
            else:
                return parts
        raise ResultError(f"{method} must return {length} dicts by agent")

    @cython.final
    cdef Py_ssize_t place_of(self, agent) except -2:
        """Returns the agent's position, or -1 for a key that is not an agent.

        Most envs use the same objects as keys, in the same order. So the position after the last
        one is tried first, which needs no hashing.
        """
        cdef PyObject* place
        self.last_place = self.last_place + 1 if self.last_place + 1 < self.count else 0
        if self.agents[self.last_place] is not agent:
            if (place := PyDict_GetItemWithError(self.places, agent)) == NULL:
                return -1
            self.last_place = <object>place
        return self.last_place

    cdef int take_observations(self, dict observations) except -1:
        """Clears the status, and then notes the observations and which agents are alive."""
        cdef Py_ssize_t place
        memset(self.rewards, 0, self.count * sizeof(double))
        memset(self.flags, 0, (<int>ALIVE + 1) * self.count)
        self.seen = list(self.blanks)
        for agent, observation in observations.items():
            if (place := self.place_of(agent)) >= 0 and observation is not None:
                self.seen[place] = observation
                self.flags[<int>PRESENT * self.count + place] = True
        for agent in self.live:
            self.place_of_observer(agent)
        self.acting, self.live = self.live, list(self.env.agents)
        for agent in self.live:
            self.flags[<int>ALIVE * self.count + self.place_of_observer(agent)] = True
        return 0

    @cython.final
    cdef Py_ssize_t place_of_observer(self, agent) except -1:
        cdef Py_ssize_t place = self.place_of(agent)
        if place < 0:
            raise ResultError(f"agent {agent!r} is in agents, but not in possible_agents")
        if not self.flags[<int>PRESENT * self.count + place]:
            raise ResultError(f"there is no observation for live agent {agent!r}")
        return place

    cdef int take_numbers(self, dict numbers, int flag, str what) except -1:
        cdef Py_ssize_t place
        for agent, number in numbers.items():
            if (place := self.place_of(agent)) < 0:
                self.check_complete(numbers, what, agent)
                continue
            self.flags[<int>PRESENT * self.count + place] = True
            if number is False:
                continue
            try:
                if flag >= 0:
                    self.flags[flag * self.count + place] = FLAG.as_flag(number)
                elif PyFloat_Check(number):
                    self.rewards[place] = PyFloat_AS_DOUBLE(number)
                else:
                    self.rewards[place] = REWARD.as_number(number)
            except ValueError as error:
                raise self.blaming(place, error) from None
        return 0

    cdef int check_complete(self, dict numbers, str what, stranger) except -1:
        """Raises if `numbers`, which has the unknown key `stranger`, lacks an agent that acted.

        The unknown key is then probably that agent's name, misspelt.
        """
        for agent in self.acting:
            if agent not in numbers:
                raise ResultError(f"there is {what} for agent {stranger!r}, which is not in "
                                  f"possible_agents, and none for agent {agent!r}")
        return 0

    cdef dict by_place(self, dict infos):
        cdef dict found = {}
        cdef Py_ssize_t place
        for agent, info in infos.items():
            if (place := self.place_of(agent)) < 0:
                found.setdefault(None, {})[agent] = info
            elif not isinstance(info, dict):
                raise self.blaming(place, f"the info is a {type(info).__name__}, expected a dict")
            elif PyDict_Size(info):
                found[place] = info
        return found

    cdef blaming(self, Py_ssize_t place, problem):
        return ResultError(f"agent {self.agents[place]!r}: {problem}")


cdef class AgentRows(AgentDicts):
    """Adapts a ParallelEnv so that observations and actions are batches with a row for each agent.

    An observation is {"rows": that batch}. No agent is terminated or truncated until the episode
    ends, and then every agent is one or the other. An agent that left earlier is terminated, so
    that no trainer bootstraps a value from its observation of zeros.
    """
    cdef Codec codec
    cdef cnp.ndarray memory
    cdef dict rows
    cdef object split

    def __init__(self, env, layout, row_layout, split):
        """`split(action)` gives each agent's part. `split` is None if an action is an array."""
        super().__init__(env, layout)
        self.codec, self.split = Codec(row_layout), split
        self.memory = np.zeros(row_layout.nbytes + 1, np.uint8)
        rows = self.codec.read_batch(cnp.PyArray_BYTES(self.memory), self.memory, None)
        self.rows = {"rows": rows, None: self.status}

    cdef dict live_actions(self, actions):
        return AgentDicts.live_actions(self, list(self.split(actions)) if self.split else actions)

    cdef observation(self, bint first):
        cdef Py_ssize_t place, count = self.count
        for place in range(count):
            try:
                self.codec.write_row(cnp.PyArray_BYTES(self.memory), place, self.seen[place], None)
            except ValueError as error:
                raise self.blaming(place, error) from None
        if first or self.live:
            memset(self.flags, 0, 2 * count)
        else:
            for place in range(count):
                if self.seen[place] is self.blanks[place]:
                    self.flags[count + place] = False
                self.flags[place] |= not self.flags[count + place]
                self.flags[<int>PRESENT * count + place] = True
        return self.rows


def blank_row(layout):
    """A value of the layout's space that is all zeros, with None for what has no column."""
    cdef bytes zeros = bytes(layout.nbytes)
    return Codec(layout).read_row(zeros, 0, [None] * len(layout.packed_paths))


def by_agent(list agents, cnp.ndarray batch):
    """Splits an array of shape (env, ..., agent) into dicts of {agent: array by env}.

    Returns a list with one dict for each index of the middle axes.
    """
    cdef cnp.npy_intp envs = cnp.PyArray_DIM(batch, 0)
    cdef cnp.ndarray columns = cnp.PyArray_NewCopy(
        cnp.PyArray_Transpose(batch.reshape(envs, -1), NULL), cnp.NPY_CORDER)
    cdef char* column = cnp.PyArray_BYTES(columns)
    cdef list dicts = [{} for _ in range(cnp.PyArray_DIM(columns, 0) // len(agents))]
    for each in dicts:
        for agent in agents:
            (<dict>each)[agent] = new_view(columns.descr, 1, &envs, column, columns)
            column += envs * cnp.PyArray_ITEMSIZE(columns)
    return dicts
