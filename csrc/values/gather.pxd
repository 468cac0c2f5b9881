from shmvec.native.codec cimport Codec


cdef int gather_into(Codec codec, char* batch, const Py_ssize_t* rows, Py_ssize_t count,
                     out) except -1
