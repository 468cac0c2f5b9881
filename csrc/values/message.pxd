cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free
from libc.stdint cimport uint8_t, uint32_t


cdef enum Tag:
    NONE
    NUMBER   # a Python bool, int or float
    SCALAR   # a NumPy scalar
    NDARRAY  # the length of each axis, then the elements in C order
    STRING   # UTF-8
    TUPLE_OF, LIST_OF
    DICT_OF  # keys and values take turns
    PICKLED

# A value in a message: this header, `size` bytes of body, and padding to a multiple of 8.
cdef struct Cell:
    uint8_t tag
    uint8_t type_num  # NumPy's number for the dtype of a NUMBER, SCALAR or NDARRAY
    uint8_t ndim
    uint8_t unused
    uint32_t size


cdef inline char* body_of(const Cell* cell) noexcept:
    return <char*>(cell + 1)


cdef inline const Cell* after(const Cell* cell) noexcept:
    return cell + 1 + (<size_t>cell.size + 7) // 8


cdef class MessageWriter:
    cdef char* start
    cdef Py_ssize_t size
    cdef Py_ssize_t capacity
    cdef bint overflowed  # the message has outgrown the memory given to `begin`, and is on the heap
    cdef object dumps

    @cython.final
    cdef inline void begin(self, char* home, Py_ssize_t capacity) noexcept:
        if self.overflowed:
            PyMem_Free(self.start)
        self.start = home
        self.capacity = capacity
        self.size = 0
        self.overflowed = False

    @cython.final
    cdef inline char* add(self, Tag tag, int type_num, int ndim, Py_ssize_t size) except NULL:
        """Appends a cell, and returns its body for the caller to fill."""
        cdef Py_ssize_t end = self.size + sizeof(Cell) + (size + 7) // 8 * 8
        if end > self.capacity:
            self.grow(end)
        cdef Cell* cell = <Cell*>(self.start + self.size)
        cell[0] = Cell(tag, type_num, ndim, 0, size)
        self.size = end
        return body_of(cell)

    @cython.final
    cdef inline Py_ssize_t open(self, Tag tag) except -1:
        """Starts a container for the cells added next. Pass the result to `close` to end it."""
        self.add(tag, 0, 0, 0)
        return self.size

    @cython.final
    cdef inline void close(self, Py_ssize_t opened) noexcept:
        (<Cell*>(self.start + opened) - 1).size = self.size - opened

    cdef int grow(self, Py_ssize_t size) except -1
    cdef char* add_array(self, int type_num, int ndim, const cnp.npy_intp* shape,
                         Py_ssize_t nbytes) except NULL
    cdef int put(self, value, str path) except -1
    cdef int put_entries(self, info, str path) except -1


cdef inline bytes copy_of(const Cell* cell):
    """A copy of the cell, which `unpack` can read later."""
    return (<char*>cell)[:<char*>after(cell) - <char*>cell]


cdef cnp.dtype dtype_of(const Cell* cell)
cdef unpack(const Cell* cell)
