"""Gives a set of objects the same order in a process and in its forks.

Python hashes a plain object by its address, and a set iterates in the order of its hashes. Forks
that do the same work still place new objects differently. So an env that picks from such a set, as
Crafter does, would part from its copies.

Here a new object's hash comes from its name, the number of the env's step, and how many objects of
that name the step has numbered. A table keeps it under the object's address. Only a new object at
that address changes the entry, so no hash changes while its object lives. Older objects keep their
addresses as hashes, which are the same in all forks.

An instance of a Python class or of `object` is numbered as it is made. Python has no such hook for
functions, generators and the like. So its allocator marks each new block, and those are numbered
when first hashed. Python recycles lists and dicts, and since 3.14 their iterators, without the
allocator. Those iterators, and bound methods such as a list's `append`, still hash by address.
"""
from cpython.mem cimport PyMem_RawFree, PyObject_Free, PyObject_Malloc
from cpython.object cimport PyObject
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport strlen


cdef extern from "Python.h":
    ctypedef Py_hash_t (*hashfunc)(PyObject*) except -1
    ctypedef int (*initproc)(PyObject*, PyObject*, PyObject*) except -1
    ctypedef struct class_t "PyTypeObject":
        const char* tp_name
        unsigned long tp_flags
        hashfunc tp_hash
        initproc tp_init
        PyObject* (*tp_alloc)(class_t*, Py_ssize_t) except NULL
    ctypedef struct PyWrapperDescrObject:
        void* d_wrapped
    ctypedef struct PyCFunctionObject:
        PyObject* m_self
    ctypedef struct PyMemAllocatorEx:
        void* (*malloc)(void*, size_t) noexcept
        void* (*calloc)(void*, size_t, size_t) noexcept
    enum: PYMEM_DOMAIN_OBJ
    unsigned long Py_TPFLAGS_IMMUTABLETYPE
    class_t PyBaseObject_Type, PyType_Type, PyMethod_Type, PyCFunction_Type
    PyObject* PyType_GenericAlloc(class_t*, Py_ssize_t) except NULL
    void PyType_Modified(class_t*)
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
    SERIES = 2  # the latest era in which objects of a name were numbered, and how many were
    MARKS = 3  # a bit for each of 64 grains

cdef struct entry_t:
    uint64_t key
    uint64_t value

cdef uint64_t SPREAD = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio
cdef hashfunc hash_by_address = NULL, plain_hash_of_method = NULL, plain_hash_of_builtin = NULL
cdef initproc plain_init_class = NULL
cdef PyMemAllocatorEx plain
cdef bint has_marked = False
cdef uint32_t era = 0  # even during a step, and odd during the other calls that follow it
cdef entry_t* entries = NULL
cdef size_t capacity = 0, used = 0


def hash_in_order():
    """Applies to the objects that are made from now on. It cannot be undone."""
    global hash_by_address, plain_hash_of_method, plain_hash_of_builtin, plain_init_class
    if hash_by_address:
        return
    make_room_or_raise()
    classes = all_classes()
    hash_by_address = replace_hash(&PyBaseObject_Type, hash_of, classes)
    plain_hash_of_method = replace_hash(&PyMethod_Type, hash_of_method, classes)
    plain_hash_of_builtin = replace_hash(&PyCFunction_Type, hash_of_builtin, classes)
    plain_init_class = PyType_Type.tp_init
    rewrap(vars(type)["__init__"], <void*>init_class)
    for each in classes:
        number_instances(<class_t*>each)
        if (<class_t*>each).tp_init == plain_init_class:
            (<class_t*>each).tp_init = init_class
    PyBaseObject_Type.tp_alloc = make
    note_call(False)


def note_call(bint is_step):
    """Comes before each call of the env, so that other calls leave the numbers of a step alone."""
    global era, has_marked
    cdef PyMemAllocatorEx marking
    if not hash_by_address:
        return
    era = (era | 1) + is_step
    has_marked = False
    PyObject_Free(PyObject_Malloc(1))
    if not has_marked:  # this is the first call, or `tracemalloc.stop` has put an allocator back
        PyMem_GetAllocator(PYMEM_DOMAIN_OBJ, &plain)
        marking = plain
        marking.malloc, marking.calloc = marking_malloc, marking_calloc
        PyMem_SetAllocator(PYMEM_DOMAIN_OBJ, &marking)


cdef hashfunc replace_hash(class_t* base, hashfunc function, list classes) except NULL:
    """Returns the old function."""
    cdef hashfunc old = base.tp_hash
    rewrap((<object>base).__hash__, <void*>function)
    for each in classes:  # all must agree, since an object can change its class
        if (<class_t*>each).tp_hash == old:
            (<class_t*>each).tp_hash = function
    return old


cdef void rewrap(method, void* function) noexcept:
    """Changes a special method of a builtin class, from which later subclasses take theirs."""
    (<PyWrapperDescrObject*>method).d_wrapped = function


cdef int init_class(PyObject* kind, PyObject* arguments, PyObject* options) except -1:
    number_instances(<class_t*>kind)
    return plain_init_class(kind, arguments, options)


cdef void number_instances(class_t* kind) noexcept:
    if kind.tp_alloc == PyType_GenericAlloc and not kind.tp_flags & Py_TPFLAGS_IMMUTABLETYPE:
        kind.tp_alloc = make
        PyType_Modified(kind)  # or specialised bytecode would go on making objects by itself


cdef PyObject* make(class_t* kind, Py_ssize_t items) except NULL:
    make_room_or_raise()
    cdef PyObject* made = PyType_GenericAlloc(kind, items)
    give_number(made, digest(kind.tp_name))
    return made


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
    global has_marked
    cdef size_t grain = <size_t>block // GRAIN
    cdef uint64_t marks = (1 << min(size // GRAIN, <size_t>GRAINS)) - 1
    has_marked = True
    if block:
        add(MARKS, grain // 64).value |= marks << grain % 64
        if grain % 64 > 64 - GRAINS:
            add(MARKS, grain // 64 + 1).value |= marks >> (64 - grain % 64)
    return block


cdef Py_hash_t hash_of(PyObject* each) except -1:
    cdef size_t grain = <size_t>each // GRAIN
    if find(MARKS, grain // 64).value >> grain % 64 & 1:
        make_room_or_raise()
        give_number(each, name_of(each))
    cdef entry_t* entry = find(HASH, grain)
    return <Py_hash_t>(<size_t>entry.value >> 1) if entry.key else hash_by_address(each)


cdef void give_number(PyObject* each, uint64_t name) noexcept:
    cdef size_t grain = <size_t>each // GRAIN
    cdef entry_t* series = add(SERIES, name)
    series.value = (series.value if series.value >> 32 == era else <uint64_t>era << 32) + 1
    add(HASH, grain).value = mix(mix(name + series.value))
    find(MARKS, grain // 64).value &= ~(<uint64_t>1 << grain % 64)


cdef uint64_t name_of(PyObject* each) except? 0:
    if PyFunction_Check(each) or PyGen_CheckExact(each) or PyCoro_CheckExact(each):
        return <uint64_t>hash((<object>each).__qualname__)
    if PyType_Check(each):  # a class has another series than its instances
        return ~digest((<class_t*>each).tp_name)
    return digest(Py_TYPE(each).tp_name)


cdef inline uint64_t digest(const char* name) noexcept:
    cdef uint64_t value = 0
    cdef size_t index
    for index in range(strlen(name)):
        value = 131 * value + name[index]
    return mix(value)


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


cdef inline int make_room_or_raise() except -1:
    if not make_room():
        raise MemoryError
    return 0


cdef inline bint make_room() noexcept:
    """Leaves room for far more than the few entries that one object needs."""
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
