/* Copying a row into a batch that is too large for the caches. */
#ifndef SHMVEC_COPY_H
#define SHMVEC_COPY_H

#include <string.h>

#include "compiler.h"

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
