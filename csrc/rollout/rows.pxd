cdef class Rows:
    cdef readonly object env_ids, steps, starts, trials
    cdef object source  # the infos, or a function that gives them
    cdef object keeper  # is given what `keep` gets. None drops it, and False refuses it
