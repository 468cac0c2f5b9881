cdef observation_space_of(env)
cdef action_space_of(env)
