"""Gives a set of objects the same order in a process and in its forks.

Python hashes a plain object by its address, and a set iterates in the order of its hashes. Forks
that do the same work still place new objects differently. So an env that picks from such a set, as
Crafter does, would part from its copies.

Here a new object's hash comes from its class's name, and from how many objects the class has made.
A table keeps it under the object's address. An entry changes only when another object is made at
that address, so no object's hash changes while it lives.
"""
import builtins

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t


cdef extern from "Python.h":
    ctypedef Py_hash_t (*hashfunc)(PyObject*) noexcept
    ctypedef struct class_t "PyTypeObject":
        const char* tp_name
        unsigned long tp_flags
        hashfunc tp_hash
        PyObject* (*tp_alloc)(class_t*, Py_ssize_t) noexcept
    ctypedef struct PyWrapperDescrObject:
        void* d_wrapped
    class_t PyBaseObject_Type, PyMethod_Type
    unsigned long Py_TPFLAGS_IMMUTABLETYPE
    PyObject* PyErr_NoMemory()
    PyObject* PyMethod_GET_SELF(PyObject*)
    PyObject* PyType_GenericAlloc(class_t*, Py_ssize_t)
    void PyType_Modified(class_t*)

cdef struct entry_t:
    size_t key  # an object's address for its hash, or one more than a class's for its count
    uint64_t value

cdef uint64_t SPREAD = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio
cdef hashfunc hash_by_address = NULL, hash_method_by_address = NULL
cdef entry_t* entries = NULL
cdef size_t capacity = 0, used = 0
cdef object plain_build_class


def hash_by_birth():
    """Applies to the objects that Python classes make from now on. It cannot be undone."""
    global hash_by_address, hash_method_by_address, plain_build_class
    if hash_by_address:
        return
    classes = all_classes()
    for each in classes:
        count_births(<class_t*>each)
    plain_build_class, builtins.__build_class__ = builtins.__build_class__, _build_class
    hash_method_by_address = replace_hash(&PyMethod_Type, hash_of_method)
    hash_by_address = replace_hash(&PyBaseObject_Type, hash_of)
    for each in classes:  # all must agree, since an object can change its class
        if (<class_t*>each).tp_hash == hash_by_address:
            (<class_t*>each).tp_hash = hash_of


def _build_class(*arguments, **options):
    built = plain_build_class(*arguments, **options)
    if isinstance(built, type):
        count_births(<class_t*>built)
    return built


cdef hashfunc replace_hash(class_t* kind, hashfunc function) except NULL:
    """Also changes `__hash__`, from which later subclasses take theirs. Returns the old one."""
    cdef hashfunc old = kind.tp_hash
    method = (<object>kind).__hash__
    (<PyWrapperDescrObject*>method).d_wrapped = <void*>function
    kind.tp_hash = function
    return old


cdef int count_births(class_t* kind) except -1:
    if kind.tp_alloc == PyType_GenericAlloc and not kind.tp_flags & Py_TPFLAGS_IMMUTABLETYPE:
        start = hash(<bytes>kind.tp_name)  # a new class has another address in each fork
        if not make_room():
            raise MemoryError
        add(<size_t>kind + 1).value = <uint64_t>start
        kind.tp_alloc = make
        PyType_Modified(kind)  # or specialised bytecode would go on making objects by itself
    return 0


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
    if not make_room():
        return PyErr_NoMemory()
    made = PyType_GenericAlloc(kind, items)
    if made:
        count = add(<size_t>kind + 1)
        count.value += 1
        add(<size_t>made).value = mix(count.value)
    return made


cdef Py_hash_t hash_of(PyObject* each) noexcept:
    cdef entry_t* entry = find(<size_t>each)
    return <Py_hash_t>(<size_t>entry.value >> 1) if entry.key else hash_by_address(each)


cdef Py_hash_t hash_of_method(PyObject* method) noexcept:
    """Python combines the hashes of the function and of the owner's address by exclusive or."""
    cdef PyObject* owner = PyMethod_GET_SELF(method)
    cdef Py_hash_t old = hash_method_by_address(method)
    return old if old == -1 else old ^ hash_by_address(owner) ^ hash_of(owner)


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


cdef inline bint make_room() noexcept:
    return 2 * used < capacity or grow()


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
