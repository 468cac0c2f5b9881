from libc.stdint cimport int64_t


cdef extern from "host.h" nogil:
    void* map_file(int file, size_t size, int64_t offset)
    int unmap_file(void* start, size_t size)
    int discard_pages(void* start, size_t size)
    int64_t read_at(int file, void* data, size_t size, int64_t offset)
    int64_t write_at(int file, const void* data, size_t size, int64_t offset)
    int resize_file(int file, int64_t size)
    int64_t file_size(int file)
    int punch_hole(int file, int64_t start, int64_t size)
