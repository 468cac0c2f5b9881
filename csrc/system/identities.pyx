"""Gives a set of objects the same order in a process and in its forks.

Python hashes a plain object by its address, and a set iterates in the order of its hashes. Forks
that do the same work still place new objects differently. So an env that picks from such a set, as
Crafter does, would part from its copies.

Here Python's allocator marks each block that it hands out. When a marked object is first hashed,
it gets the next number in a series for its name, which a table then keeps under its address. Only
a new block at that address is marked again, so no object's hash changes while it lives. Older
objects keep their addresses as hashes, which are the same in all forks. The marks make
CartPole and MiniGrid 4% slower, so only an env that has a snapshot gets them.

Python recycles lists and dicts, and since 3.14 their iterators, without asking the allocator. Those
iterators, and bound methods such as a list's `append`, therefore still hash by address.
"""
from cpython.mem cimport PyMem_RawFree
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t
from libc.string cimport strlen


cdef extern from "Python.h":
    ctypedef Py_hash_t (*hashfunc)(PyObject*) except -1
    ctypedef struct class_t "PyTypeObject":
        const char* tp_name
        hashfunc tp_hash
    ctypedef struct PyWrapperDescrObject:
        void* d_wrapped
    ctypedef struct PyCFunctionObject:
        PyObject* m_self
    ctypedef struct PyMemAllocatorEx:
        void* (*malloc)(void*, size_t) noexcept
        void* (*calloc)(void*, size_t, size_t) noexcept
    enum: PYMEM_DOMAIN_OBJ
    class_t PyBaseObject_Type, PyMethod_Type, PyCFunction_Type
    class_t* Py_TYPE(PyObject*)
    bint PyType_Check(PyObject*)
    bint PyFunction_Check(PyObject*)
    bint PyGen_CheckExact(PyObject*)
    bint PyCoro_CheckExact(PyObject*)
    PyObject* PyMethod_GET_SELF(PyObject*)
    void* PyMem_RawCalloc(size_t, size_t)
    void PyMem_GetAllocator(int, PyMemAllocatorEx*)
    void PyMem_SetAllocator(int, PyMemAllocatorEx*)

cdef enum:
    GRAIN = 2 * sizeof(void*)  # the bytes that one mark covers; no object is smaller
    GRAINS = 3  # an object starts in one of a block's first grains, behind Python's own headers

cdef enum Purpose:  # of an entry; it is in the two lowest bits of the key
    HASH = 1  # the object at an address
    SERIES = 2  # how many objects of a name have been hashed
    MARKS = 3  # a bit for each of 64 grains

cdef struct entry_t:
    uint64_t key
    uint64_t value

cdef uint64_t SPREAD = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio
cdef hashfunc hash_by_address = NULL, plain_hash_of_method = NULL, plain_hash_of_builtin = NULL
cdef PyMemAllocatorEx plain
cdef entry_t* entries = NULL
cdef size_t capacity = 0, used = 0


def hash_in_order():
    """Applies to the objects that are made from now on. It cannot be undone."""
    global hash_by_address, plain_hash_of_method, plain_hash_of_builtin
    if hash_by_address:
        return
    if not make_room():
        raise MemoryError
    classes = all_classes()
    hash_by_address = replace_hash(&PyBaseObject_Type, hash_of, classes)
    plain_hash_of_method = replace_hash(&PyMethod_Type, hash_of_method, classes)
    plain_hash_of_builtin = replace_hash(&PyCFunction_Type, hash_of_builtin, classes)
    PyMem_GetAllocator(PYMEM_DOMAIN_OBJ, &plain)
    cdef PyMemAllocatorEx marking = plain
    marking.malloc, marking.calloc = marking_malloc, marking_calloc
    PyMem_SetAllocator(PYMEM_DOMAIN_OBJ, &marking)


cdef hashfunc replace_hash(class_t* base, hashfunc function, list classes) except NULL:
    """Also changes `__hash__`, from which later subclasses take theirs. Returns the old one."""
    cdef hashfunc old = base.tp_hash
    method = (<object>base).__hash__
    (<PyWrapperDescrObject*>method).d_wrapped = <void*>function
    for each in classes:  # all must agree, since an object can change its class
        if (<class_t*>each).tp_hash == old:
            (<class_t*>each).tp_hash = function
    return old


cdef list all_classes():
    cdef list found = [object]
    cdef set seen = set()
    for base in found:
        for each in type.__subclasses__(base):
            if id(each) not in seen:  # a metaclass may have made its classes unhashable
                seen.add(id(each))
                found.append(each)
    return found


cdef void* marking_malloc(void* context, size_t size) noexcept:
    return marked(plain.malloc(context, size), size) if make_room() else NULL


cdef void* marking_calloc(void* context, size_t count, size_t size) noexcept:
    return marked(plain.calloc(context, count, size), count * size) if make_room() else NULL


cdef inline void* marked(void* block, size_t size) noexcept:
    cdef size_t grain = <size_t>block // GRAIN
    cdef uint64_t marks = (1 << min(size // GRAIN, <size_t>GRAINS)) - 1
    if block:
        add(MARKS, grain // 64).value |= marks << grain % 64
        if grain % 64 > 64 - GRAINS:
            add(MARKS, grain // 64 + 1).value |= marks >> (64 - grain % 64)
    return block


cdef Py_hash_t hash_of(PyObject* each) except -1:
    cdef size_t grain = <size_t>each // GRAIN
    if find(MARKS, grain // 64).value >> grain % 64 & 1:
        give_number(each, grain)
    cdef entry_t* entry = find(HASH, grain)
    return <Py_hash_t>(<size_t>entry.value >> 1) if entry.key else hash_by_address(each)


cdef int give_number(PyObject* each, size_t grain) except -1:
    cdef uint64_t name = name_of(each)
    if not make_room():
        raise MemoryError
    cdef entry_t* series = add(SERIES, name)
    series.value += 1
    add(HASH, grain).value = mix(name + series.value)
    find(MARKS, grain // 64).value &= ~(<uint64_t>1 << grain % 64)
    return 0


cdef uint64_t name_of(PyObject* each) except? 0:
    """Each name has its own series, so that what shmvec hashes leaves the env's numbers alone."""
    if PyFunction_Check(each) or PyGen_CheckExact(each) or PyCoro_CheckExact(each):
        return <uint64_t>hash((<object>each).__qualname__)
    cdef const char* name = (<class_t*>each if PyType_Check(each) else Py_TYPE(each)).tp_name
    cdef uint64_t value = PyType_Check(each)
    cdef size_t index
    for index in range(strlen(name)):
        value = mix(value + name[index])
    return value


cdef Py_hash_t hash_of_method(PyObject* method) except -1:
    return with_owner(plain_hash_of_method(method), PyMethod_GET_SELF(method))


cdef Py_hash_t hash_of_builtin(PyObject* method) except -1:
    return with_owner(plain_hash_of_builtin(method), (<PyCFunctionObject*>method).m_self)


cdef Py_hash_t with_owner(Py_hash_t old, PyObject* owner) except -1:
    """Python combines the hashes of the function and of the owner's address by exclusive or."""
    cdef Py_hash_t new = old ^ hash_by_address(owner) ^ hash_of(owner) if owner else old
    return -2 if new == -1 else new


cdef inline uint64_t mix(uint64_t value) noexcept:
    value *= SPREAD
    return value ^ (value >> 32)


cdef inline entry_t* find(Purpose purpose, uint64_t number) noexcept:
    """Returns the entry, or the empty one where it belongs."""
    return find_key(number << 2 | purpose)


cdef inline entry_t* find_key(uint64_t key) noexcept:
    cdef size_t index = mix(key) & (capacity - 1)
    while entries[index].key and entries[index].key != key:
        index = (index + 1) & (capacity - 1)
    return &entries[index]


cdef inline entry_t* add(Purpose purpose, uint64_t number) noexcept:
    global used
    cdef entry_t* entry = find(purpose, number)
    if not entry.key:
        entry.key, used = number << 2 | purpose, used + 1
    return entry


cdef inline bint make_room() noexcept:
    return 2 * used < capacity or grow()


cdef bint grow() noexcept:
    global entries, capacity
    cdef entry_t* old = entries
    cdef size_t index, old_capacity = capacity, wanted = max(2 * capacity, <size_t>1024)
    cdef entry_t* larger = <entry_t*>PyMem_RawCalloc(wanted, sizeof(entry_t))
    if not larger:
        return False
    entries, capacity = larger, wanted
    for index in range(old_capacity):
        if old[index].key:
            find_key(old[index].key)[0] = old[index]
    PyMem_RawFree(old)
    return True
