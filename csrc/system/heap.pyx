"""A search of all Python objects, which is too slow in Python once torch is imported."""
import gc

from cpython.type cimport PyType_IsSubtype


cdef extern from *:
    """
    #define has_finalizer(object) (Py_TYPE(object)->tp_finalize != NULL)
    """
    bint has_finalizer(object each)


def objects_with_finalizers(type also=None):
    """Those that have a `__del__`, as files do, and the instances of `also`.

    It misses what `gc.freeze()` has frozen.
    """
    return [each for each in <list>gc.get_objects()
            if has_finalizer(each) or (also is not None and PyType_IsSubtype(type(each), also))]
