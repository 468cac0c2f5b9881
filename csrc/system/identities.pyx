"""Gives a set of objects the same order in a process and in its forks.

Python hashes a plain object by its address, and a set iterates in the order of its hashes. Forks
that do the same work still place new objects differently. So an env that picks from such a set, as
Crafter does, would part from its copies.

Here a new object's hash comes from its class, and from how many objects that class has made. A
table keeps it under the object's address. An entry changes only when another object is made at that
address, so no object's hash changes while it lives.
"""
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t


cdef extern from "Python.h":
    ctypedef Py_hash_t (*hashfunc)(PyObject*) noexcept
    ctypedef struct class_t "PyTypeObject":
        unsigned long tp_flags
        hashfunc tp_hash
        PyObject* (*tp_alloc)(class_t*, Py_ssize_t) noexcept
    ctypedef struct PyWrapperDescrObject:
        void* d_wrapped
    unsigned long Py_TPFLAGS_IMMUTABLETYPE
    PyObject* PyErr_NoMemory()
    PyObject* PyType_GenericAlloc(class_t*, Py_ssize_t)
    void PyType_Modified(class_t*)

cdef struct entry_t:
    size_t key  # an object's address for its hash, or one more than a class's for its count
    uint64_t value

cdef uint64_t SPREAD = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio
cdef hashfunc hash_by_address = NULL
cdef entry_t* entries = NULL
cdef size_t capacity = 0, used = 0


def hash_by_birth():
    """Applies to the objects that today's Python classes make from now on. It cannot be undone."""
    global hash_by_address
    cdef class_t* kind
    if hash_by_address:
        return
    if not grow():
        raise MemoryError
    classes = all_classes()
    hash_by_address = (<class_t*>object).tp_hash
    # Later classes take their hash function from `object.__hash__`. All must use the same one,
    # since an object can change its class.
    method = object.__hash__
    (<PyWrapperDescrObject*>method).d_wrapped = <void*>hash_of
    for each in classes:
        kind = <class_t*>each
        if kind.tp_hash != hash_by_address:
            continue
        kind.tp_hash = hash_of
        if kind.tp_alloc == PyType_GenericAlloc and not kind.tp_flags & Py_TPFLAGS_IMMUTABLETYPE:
            kind.tp_alloc = make
            PyType_Modified(kind)  # or specialised bytecode would go on making them by itself


cdef list all_classes():
    cdef list found = [object]
    cdef set seen = set()
    for base in found:
        for each in type.__subclasses__(base):
            if id(each) not in seen:  # a metaclass may have made its classes unhashable
                seen.add(id(each))
                found.append(each)
    return found


cdef PyObject* make(class_t* kind, Py_ssize_t items) noexcept:
    cdef entry_t* count
    cdef PyObject* made
    if 2 * used > capacity and not grow():
        return PyErr_NoMemory()
    made = PyType_GenericAlloc(kind, items)
    if made:
        count = add(<size_t>kind + 1)
        count.value += 1
        add(<size_t>made).value = mix(mix(<size_t>kind) + count.value)
    return made


cdef Py_hash_t hash_of(PyObject* each) noexcept:
    cdef entry_t* entry = find(<size_t>each)
    return <Py_hash_t>(<size_t>entry.value >> 1) if entry.key else hash_by_address(each)


cdef inline uint64_t mix(uint64_t value) noexcept:
    value *= SPREAD
    return value ^ (value >> 32)


cdef inline entry_t* find(size_t key) noexcept:
    """Returns the key's entry, or the empty one where it belongs."""
    cdef size_t index = mix(key) & (capacity - 1)
    while entries[index].key and entries[index].key != key:
        index = (index + 1) & (capacity - 1)
    return &entries[index]


cdef inline entry_t* add(size_t key) noexcept:
    global used
    cdef entry_t* entry = find(key)
    used += not entry.key
    entry.key = key
    return entry


cdef bint grow() noexcept:
    global entries, capacity
    cdef entry_t* old = entries
    cdef size_t index, old_capacity = capacity, wanted = max(2 * capacity, <size_t>1024)
    cdef entry_t* larger = <entry_t*>PyMem_Calloc(wanted, sizeof(entry_t))
    if not larger:
        return False
    entries, capacity = larger, wanted
    for index in range(old_capacity):
        if old[index].key:
            find(old[index].key)[0] = old[index]
    PyMem_Free(old)
    return True
