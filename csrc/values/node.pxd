cimport cython
from cpython.dict cimport PyDict_CheckExact, PyDict_GetItemWithError
from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_CheckExact

from shmvec.native.leaf cimport Leaf


# The values of shmvec.spaces.layout.Kind.
cdef enum NodeKind:
    ARRAY, TUPLE, DICT, TEXT, ONE_OF, CUSTOM, PACKED


cdef class CodecNode:
    cdef NodeKind kind
    cdef str path
    cdef tuple children
    cdef object key         # where the parent keeps this node: a Dict's key or a Tuple's position
    cdef Py_ssize_t place   # its position among its parent's children
    cdef Leaf leaf          # ARRAY, TEXT and ONE_OF: one row of the node's own column
    cdef Py_ssize_t offset  # where that column starts; for PACKED, the index among packed leaves
    cdef bint scalar        # a row reads as a NumPy scalar
    cdef object layout_node  # the layout's own node, for the paths where speed does not matter

    # Plain tuples and dicts are taken apart inline, because a call to another module would cost
    # more than the work itself.

    @cython.final
    cdef inline int check_length(self, value) except -1:
        """Raises if this node is a Tuple, and `value` is not a sequence of the same length.

        The value for a Dict is not checked, since it may have extra keys.
        """
        if self.kind != TUPLE or (
                PyTuple_CheckExact(value) and len(<tuple>value) == len(self.children)):
            return 0
        return self.check_sequence(value)

    @cython.final
    cdef inline pick(self, CodecNode child, value):
        """Returns the part of `value` that belongs to `child`. Call `check_length` first."""
        cdef PyObject* found
        if self.kind == TUPLE:
            return (<tuple>value)[child.place] if PyTuple_CheckExact(value) else value[child.key]
        if PyDict_CheckExact(value):
            found = PyDict_GetItemWithError(value, child.key)
            if found != NULL:
                return <object>found
        return self.look_up(child, value)

    cdef int check_sequence(self, value) except -1
    cdef look_up(self, CodecNode child, value)
