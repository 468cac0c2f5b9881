/* All that is particular to a compiler: atomics, bit scans, prefetching and the CPU's features.
 *
 * The branch for MSVC follows Microsoft's documentation of its intrinsics, and only clang has
 * compiled it. In that branch, each plain load or store is ordered by the fence beside it.
 */
#ifndef SHMVEC_COMPILER_H
#define SHMVEC_COMPILER_H

#include <stdint.h>

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#define ON_X86_64
#elif defined(__aarch64__) || defined(_M_ARM64)
#define ON_ARM64
#endif

#ifdef _MSC_VER
#include <intrin.h>
#define THREAD_LOCAL __declspec(thread)
#define NEVER_INLINE __declspec(noinline)
#define AVX2 /* MSVC allows any intrinsic in any function */

#ifdef ON_X86_64
/* x86 keeps acquire and release order by itself, so only the compiler needs a fence. */
#define one_way_fence() _ReadWriteBarrier()
#define full_fence() (_ReadWriteBarrier(), _mm_mfence(), _ReadWriteBarrier())
#define prefetch_to_write(address) _m_prefetchw(address)

static inline int has_avx2(void) {
    static int answer = -1;
    if (answer < 0) {
        int highest[4], basic[4], extended[4];
        __cpuid(highest, 0);
        __cpuid(basic, 1);
        __cpuidex(extended, 7, 0);
        /* The system must also save the wide registers when it switches threads. */
        int is_saved = (basic[2] >> 27 & 1) && (_xgetbv(0) & 6) == 6;
        answer = highest[0] >= 7 && is_saved && (extended[1] >> 5 & 1);
    }
    return answer;
}
#else
#define one_way_fence() __dmb(_ARM64_BARRIER_ISH)
#define full_fence() __dmb(_ARM64_BARRIER_ISH)
#define prefetch_to_write(address) __prefetch(address)
#endif

static inline uint32_t load_acquire(const uint32_t *word) {
    uint32_t value = __iso_volatile_load32((const volatile int *)word);
    one_way_fence();
    return value;
}

static inline void store_release(uint32_t *word, uint32_t value) {
    one_way_fence();
    __iso_volatile_store32((volatile int *)word, value);
}

static inline int lowest_bit(uint32_t bits) {
    unsigned long place;
    _BitScanForward(&place, bits);
    return (int)place;
}

#define load_ordered(word) (full_fence(), load_acquire(word))
#define store_ordered(word, value) ((void)_InterlockedExchange((volatile long *)(word), value))
#define add_and_fetch(word, n) (_InterlockedExchangeAdd((volatile long *)(word), n) + (n))
#define fetch_and_mask(word, bits) ((uint32_t)_InterlockedAnd((volatile long *)(word), bits))
#define set_bits(word, bits) ((void)_InterlockedOr((volatile long *)(word), bits))
#define fetch_and_add_64(word, n) _InterlockedExchangeAdd64(word, n)

#else /* GCC and Clang */
#define THREAD_LOCAL __thread
#define NEVER_INLINE __attribute__((noinline))
#define AVX2 __attribute__((target("avx2")))
#define has_avx2() __builtin_cpu_supports("avx2")
#define prefetch_to_write(address) __builtin_prefetch(address, 1)
#define lowest_bit(bits) __builtin_ctz(bits)

/* All of these but load_acquire and store_release are sequentially consistent. */
#define full_fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define load_acquire(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
#define store_release(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)
#define load_ordered(word) __atomic_load_n(word, __ATOMIC_SEQ_CST)
#define store_ordered(word, value) __atomic_store_n(word, value, __ATOMIC_SEQ_CST)
#define add_and_fetch(word, n) __atomic_add_fetch(word, n, __ATOMIC_SEQ_CST)
#define fetch_and_mask(word, bits) __atomic_fetch_and(word, bits, __ATOMIC_SEQ_CST)
#define set_bits(word, bits) ((void)__atomic_fetch_or(word, bits, __ATOMIC_SEQ_CST))
#define fetch_and_add_64(word, n) __atomic_fetch_add(word, n, __ATOMIC_SEQ_CST)
#endif

#define increment(word) ((void)add_and_fetch(word, 1))

#endif
