"""A layout's tree in compiled form, and how a nested value is taken apart along it."""
import reprlib
import sys
from collections.abc import Mapping

from shmvec.errors import StructureError

cimport cython

from shmvec.native.leaf cimport Leaf


@cython.final
cdef class CodecNode:
    def __init__(self, layout_node, key=None, place=0):
        self.layout_node = layout_node
        self.kind = layout_node.kind
        self.path = layout_node.path
        # Python interns the string literals that an env uses as keys. If this key is interned too,
        # a lookup compares only addresses, and no characters.
        self.key = sys.intern(key) if type(key) is str else key
        self.place = place
        self.offset = layout_node.offset
        self.scalar = layout_node.scalar
        self.children = tuple([CodecNode(child, name, i)
                               for i, (name, child) in enumerate(layout_node.children.items())])
        if layout_node.dtype is not None:
            self.leaf = Leaf(layout_node.path, layout_node.dtype, layout_node.shape)

    cdef int check_sequence(self, value) except -1:
        cdef Py_ssize_t expected = len(self.children)
        if (isinstance(value, (str, bytes, Mapping)) or not hasattr(value, "__getitem__")
                or getattr(value, "ndim", 1) == 0):
            raise StructureError(
                f"{self.path} is {reprlib.repr(value)}, expected a tuple of {expected} items")
        if len(value) != expected:
            raise ValueError(f"{self.path} has {len(value)} items, expected {expected}")
        return 0

    cdef look_up(self, CodecNode child, value):
        try:
            return value[child.key]
        except KeyError:
            raise ValueError(f"{child.path} is missing") from None
        except (TypeError, IndexError, ValueError):
            raise StructureError(f"{self.path} is {reprlib.repr(value)}, expected a dict") from None
