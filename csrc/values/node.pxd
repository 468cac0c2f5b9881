from shmvec.native.leaf cimport Leaf


# The values of shmvec.spaces.layout.Kind.
cdef enum Kind:
    ARRAY, TUPLE, DICT, TEXT, ONE_OF, CUSTOM, PACKED


cdef class CodecNode:
    cdef Kind kind
    cdef str path
    cdef tuple children
    cdef object key         # where the parent keeps this node: a Dict's key or a Tuple's position
    cdef Py_ssize_t place   # its position among its parent's children
    cdef Leaf leaf          # ARRAY, TEXT and ONE_OF: one row of the node's own column
    cdef Py_ssize_t offset  # of that column; for PACKED, the node's position among the packed
    cdef bint scalar        # a row reads as a NumPy scalar
    cdef object layout_node        # the layout's node, for what is not hot

    cdef int check_length(self, value) except -1
    cdef pick(self, CodecNode child, value)
