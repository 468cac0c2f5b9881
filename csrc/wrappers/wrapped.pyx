"""Looks up an env's present spaces, without a Python call for each wrapper on the way.

The spaces cannot be cached. Gymnasium's wrappers look them up in every step, so an env may change
them between steps.
"""
from gymnasium import Wrapper

from cpython.object cimport PyObject_TypeCheck, PyTypeObject

cdef type WRAPPER = Wrapper
cdef object OBSERVATION_SPACE = Wrapper.observation_space, ACTION_SPACE = Wrapper.action_space


cdef observation_space_of(env):
    return look_through(env, "observation_space", OBSERVATION_SPACE, "_observation_space")


cdef action_space_of(env):
    return look_through(env, "action_space", ACTION_SPACE, "_action_space")


cdef inline look_through(env, str name, inherited, str override):
    while PyObject_TypeCheck(env, <PyTypeObject*>WRAPPER) and getattr(type(env), name) is inherited:
        if (space := getattr(env, override)) is not None:
            return space
        env = env.env
    return getattr(env, name)
