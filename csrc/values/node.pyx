"""A layout's tree in compiled form, and how a nested value is taken apart along it."""
import reprlib
import sys
from collections.abc import Mapping

from shmvec.errors import StructureError

cimport cython
from cpython.dict cimport PyDict_CheckExact, PyDict_GetItemWithError
from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_CheckExact

from shmvec.native.leaf cimport Leaf


@cython.final
cdef class CodecNode:
    def __init__(self, layout_node, key=None, place=0):
        self.layout_node = layout_node
        self.kind = layout_node.kind
        self.path = layout_node.path
        # An env's literal keys are interned, so a lookup then ends at comparing addresses.
        self.key = sys.intern(key) if type(key) is str else key
        self.place = place
        self.offset = layout_node.offset
        self.scalar = layout_node.scalar
        self.children = tuple([CodecNode(child, name, i)
                               for i, (name, child) in enumerate(layout_node.children.items())])
        if layout_node.dtype is not None:
            self.leaf = Leaf(layout_node.path, layout_node.dtype, layout_node.shape)

    cdef int check_length(self, value) except -1:
        """Refuses a value for a Tuple that has more or fewer items. A Dict may have more."""
        cdef Py_ssize_t expected = len(self.children)
        if self.kind != TUPLE:
            return 0
        if not PyTuple_CheckExact(value) and (
                isinstance(value, (str, bytes, Mapping)) or not hasattr(value, "__getitem__")
                or getattr(value, "ndim", 1) == 0):
            raise StructureError(
                f"{self.path} is {reprlib.repr(value)}, expected a tuple of {expected} items")
        if len(value) != expected:
            raise ValueError(f"{self.path} has {len(value)} items, expected {expected}")
        return 0

    cdef pick(self, CodecNode child, value):
        """The part of `value` that belongs to `child`. `check_length` must have passed it."""
        cdef PyObject* found
        if self.kind == TUPLE:
            return (<tuple>value)[child.place] if PyTuple_CheckExact(value) else value[child.key]
        if PyDict_CheckExact(value):
            found = PyDict_GetItemWithError(value, child.key)
            if found != NULL:
                return <object>found
        else:
            try:
                return value[child.key]
            except KeyError:
                pass
            except (TypeError, IndexError, ValueError):
                raise StructureError(
                    f"{self.path} is {reprlib.repr(value)}, expected a dict") from None
        raise ValueError(f"{child.path} is missing")
