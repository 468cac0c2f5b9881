/* Copying into a batch, where memcpy or NumPy would be slow. */
#ifndef SHMVEC_COPY_H
#define SHMVEC_COPY_H

#include <stdint.h>
#include <string.h>

#include "compiler.h"

/* Copies a matrix of 4-byte items from Fortran's order into C's. NumPy would start a loop for each
 * row, which takes longer than a short row's items. Both matrices must be aligned. */
static inline void transpose_words(uint32_t *target, const uint32_t *source, size_t rows,
                                   size_t columns) {
    size_t column = 0;
    for (; column + 4 <= columns; column += 4) {
        const uint32_t *from = source + column * rows;
        for (size_t row = 0; row < rows; row++) {
            uint32_t four[] = {from[row], from[rows + row], from[2 * rows + row],
                               from[3 * rows + row]};
            memcpy(target + row * columns + column, four, sizeof four);
        }
    }
    for (; column < columns; column++)
        for (size_t row = 0; row < rows; row++)
            target[row * columns + column] = source[column * rows + row];
}

#ifdef ON_X86_64
#include <emmintrin.h>

/* Copies with non-temporal stores, which do not first read the cache lines that they overwrite.
 * `target` and `source` must not overlap. */
static inline void stream_bytes(char *target, const char *source, size_t size) {
    size_t done = (0 - (uintptr_t)target) % 64;
    if (done > size) done = size;
    memcpy(target, source, done);
    for (; size - done >= 64; done += 64) {
        const __m128i *from = (const __m128i *)(source + done);
        __m128i *to = (__m128i *)(target + done);
        /* The hardware's own prefetching stops at the end of each page, so the next page is asked
         * for here. A prefetch never faults, even past the end of `source`. */
        _mm_prefetch((const char *)((uintptr_t)from + 4096), _MM_HINT_T1);
        __m128i a = _mm_loadu_si128(from), b = _mm_loadu_si128(from + 1);
        __m128i c = _mm_loadu_si128(from + 2), d = _mm_loadu_si128(from + 3);
        _mm_stream_si128(to, a);
        _mm_stream_si128(to + 1, b);
        _mm_stream_si128(to + 2, c);
        _mm_stream_si128(to + 3, d);
    }
    _mm_sfence(); /* a release store alone does not order non-temporal stores */
    memcpy(target + done, source + done, size - done);
}

#else
#define stream_bytes memcpy
#endif
#endif
