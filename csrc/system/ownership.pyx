"""Tells a process from its forked children, and gives those private copies of claimed pages.

A forked child inherits arrays over shared memory. The parent reuses that memory once its own arrays
are gone, which would change the child's arrays. So the parent claims the pages that its arrays
view, and each fork deals with the claims in one of two ways:

- A rollout's pages become private to the parent, and stay so. The kernel then shares them with all
  children until one writes, as it does any other array.
- A slot must stay shared with the workers. So the child gets a private copy of what it held.

All this happens inside fork() itself, which Python calls with the GIL held. Python's own fork hooks
would not do: other threads run before and after them, and may claim pages or fork too.
"""
import os

from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from shmvec.native.memory cimport Memory


cdef extern from *:
    """
    #include "host.h"
    static THREAD_LOCAL int forking_from_python;  /* C libraries fork without the GIL */
    #ifdef _WIN32
    #define around_forks(before, in_parent, in_child) ((void)0)
    #define make_private(start, size) 0
    #define take_from_file(start, size, file, offset) 0
    #else
    #include <pthread.h>
    #define around_forks pthread_atfork
    #define make_private(start, size) (mmap(start, size, PROT_READ | PROT_WRITE, \\
                                       MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0) != MAP_FAILED)

    /* Makes a shared mapping private in place, and frees its part of the file. Other threads may
     * read and write all the while: the private mapping shows the file until a page is written, and
     * adding zero to each page has the kernel copy it without losing anybody's write. */
    static int take_from_file(char *start, size_t size, int file, int64_t offset) {
        const size_t page = 4096, piece = 16 << 20;
        const int flags = MAP_PRIVATE | MAP_FIXED;
        if (mmap(start, size, PROT_READ | PROT_WRITE, flags, file, offset) != start) return 0;
        for (size_t done = 0; done < size; done += piece) {
            size_t length = size - done < piece ? size - done : piece;
            for (size_t i = 0; i < length; i += page)
                add_and_fetch((volatile uint32_t *)(start + done + i), 0);
            (void)!punch_hole(file, offset + done, length);
        }
        return 1;
    }
    #endif
    """
    bint forking_from_python
    void around_forks(void (*before)() noexcept nogil, void (*in_parent)() noexcept nogil,
                      void (*in_child)() noexcept nogil)
    bint make_private(char* start, size_t size)
    bint take_from_file(char* start, size_t size, int file, int64_t offset)

cdef unsigned forks = 0   # how many forks lie between the first process and this one
cdef Claim claims         # the head of the list of claims
cdef list copies = []  # the memory, offset and contents of each claim, during a fork


cdef const unsigned* process_stamp() noexcept:
    """The address of a number that changes in a forked child. Reading it needs no system call."""
    return &forks


cdef void claim_pages(Claim* claim, Memory memory, char* start, Py_ssize_t size) noexcept:
    """Claims a range of `memory`. Keep `claim` and `memory` alive until `release_pages`."""
    claim[0] = Claim(<PyObject*>memory, start, size, &claims, claims.next, -1, 0)
    claims.next.previous = claim
    claims.next = claim


cdef bint release_pages(Claim* claim) noexcept:
    """Ends a claim. Returns False if a fork has ended it already, by making the pages private."""
    if claim.next == claim:
        return False
    claim.previous.next = claim.next
    claim.next.previous = claim.previous
    claim.previous = claim.next = claim
    return True


cdef void before_fork() noexcept nogil:
    if forking_from_python:
        with gil:
            take_copies()


cdef void after_fork_in_parent() noexcept nogil:
    if forking_from_python:
        with gil:
            copies.clear()


cdef void after_fork_in_child() noexcept nogil:
    global forks
    forks += 1


cdef void privatise_claims(int file) noexcept:
    """Makes the claimed pages of `file`, or with -1 of all files, private, and ends their claims.

    Where the system cannot do that, the claim stays, and each forked child gets a copy.
    """
    cdef Claim* claim
    cdef Claim* following = claims.next
    while following != &claims:
        claim, following = following, following.next
        if claim.file >= 0 and file in (claim.file, -1):
            if take_from_file(claim.start, claim.size, claim.file, claim.offset):
                release_pages(claim)
            claim.file = -1


cdef int take_copies() except -1:
    privatise_claims(-1)
    cdef Claim* claim = claims.next
    while claim != &claims:
        memory = <Memory>claim.memory
        copies.append((memory, claim.start - memory.start, claim.start[:claim.size]))
        claim = claim.next
    return 0


def expect_fork():
    global forking_from_python
    forking_from_python = True


def forget_fork():
    global forking_from_python
    forking_from_python = False


def adopt_copies():
    """Runs in a forked child, and replaces each claimed range with a private copy.

    Private pages need no claim, so all the inherited claims leave the list.
    """
    cdef Memory memory
    cdef Py_ssize_t offset
    cdef bytes contents
    forget_fork()
    while claims.next != &claims:
        release_pages(claims.next)
    while copies:
        memory, offset, contents = copies.pop()
        if not make_private(memory.start + offset, len(contents)):
            raise MemoryError("cannot give the forked process its own copy of a batch")
        memcpy(memory.start + offset, <char*>contents, len(contents))


claims.previous = claims.next = &claims
around_forks(before_fork, after_fork_in_parent, after_fork_in_child)
if hasattr(os, "fork"):
    os.register_at_fork(
        before=expect_fork, after_in_parent=forget_fork, after_in_child=adopt_copies)
