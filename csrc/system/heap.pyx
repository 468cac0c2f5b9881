"""Searches all Python objects. A loop in Python is too slow for that once torch is imported."""
import gc

from cpython.type cimport PyType_IsSubtype


cdef extern from *:
    """
    #define has_finalizer(object) (Py_TYPE(object)->tp_finalize != NULL)
    """
    bint has_finalizer(object each)


def objects_with_finalizers(tuple also=()):
    """Returns the objects that have a `__del__`, as files do, and the instances of `also`.

    Objects that `gc.freeze()` has frozen are not found.
    """
    cdef list found = []
    for each in <list>gc.get_objects():
        if has_finalizer(each):
            found.append(each)
            continue
        for kind in also:
            if PyType_IsSubtype(type(each), kind):
                found.append(each)
    return found
