/* The loops that turn frames grey and shrink them. They round exactly as NumPy and OpenCV do.
 *
 * On x86-64, neither library fuses a multiplication with an addition, so this file must be compiled
 * with -ffp-contract=off. On Arm, OpenCV's compiler does fuse them, so the kernel there uses fused
 * instructions explicitly.
 */
#ifndef SHMVEC_PIXELS_H
#define SHMVEC_PIXELS_H

#include <stddef.h>
#include <string.h>

#include "compiler.h"

static inline uint8_t gray_of(uint8_t red, uint8_t green, uint8_t blue) {
    return (uint8_t)(int32_t)(red * 0.2125 + green * 0.7154 + blue * 0.0721);
}

/* Each byte of a shrunk row is a weighted sum of source bytes, and a group is eight neighbouring
 * sums. A column_term holds one term of each sum in a group. Each half of the group picks its four
 * source bytes from a window: WINDOW_BYTES of the source row, at an offset in `windows`. */
#define WINDOW_BYTES 16
typedef struct {
    uint8_t picks[8][4]; /* a place in the window, then three times 0x80, which picks zero */
    float weights[8];
    int32_t windows[2];
} column_term;

/* The weight of one source row in one target row. The terms are sorted by target, then source. */
typedef struct {
    int32_t source, target;
    float weight;
} row_term;

typedef struct {
    const column_term *columns; /* `terms` entries for each of the `groups` groups */
    const row_term *rows;
    ptrdiff_t groups, terms, row_terms, source_width, target_width; /* widths are in bytes */
} shrink_plan;

#if defined(ON_X86_64)
#include <immintrin.h>
#define has_kernels() has_avx2()

AVX2 static inline __m256d weigh(__m128i pixels, int channel, double weight) {
    __m128i picks = _mm_add_epi32(_mm_setr_epi32(0, 3, 6, 9), _mm_set1_epi32(channel - 256));
    __m256d values = _mm256_cvtepi32_pd(_mm_shuffle_epi8(pixels, picks));
    return _mm256_mul_pd(values, _mm256_set1_pd(weight));
}

AVX2 static inline __m128i gray_of_four(const uint8_t *rgb) {
    __m128i pixels = _mm_loadu_si128((const __m128i *)rgb);
    __m256d sum = _mm256_add_pd(weigh(pixels, 0, 0.2125), weigh(pixels, 1, 0.7154));
    return _mm256_cvttpd_epi32(_mm256_add_pd(sum, weigh(pixels, 2, 0.0721)));
}

AVX2 static inline void store_eight(uint8_t *target, __m128i low, __m128i high) {
    __m128i shorts = _mm_packs_epi32(low, high);
    _mm_storel_epi64((__m128i *)target, _mm_packus_epi16(shorts, shorts));
}

/* Turns pixels grey, eight at a time, and returns how many it has done. It leaves at least the last
 * two, because each load reads 4 bytes past the pixels that it uses. */
AVX2 static ptrdiff_t gray_in_eights(const uint8_t *rgb, ptrdiff_t count, uint8_t *gray) {
    ptrdiff_t done = 0;
    for (; done + 10 <= count; done += 8)
        store_eight(gray + done, gray_of_four(rgb + 3 * done), gray_of_four(rgb + 3 * done + 12));
    return done;
}

AVX2 static inline void shrink_row(const shrink_plan *plan, const uint8_t *row, float *shrunk) {
    const column_term *term = plan->columns;
    for (ptrdiff_t group = 0; group < plan->groups; group++) {
        __m256 sum = _mm256_setzero_ps();
        for (const column_term *end = term + plan->terms; term < end; term++) {
            __m256i bytes = _mm256_set_m128i(_mm_loadu_si128((void *)(row + term->windows[1])),
                                             _mm_loadu_si128((void *)(row + term->windows[0])));
            bytes = _mm256_shuffle_epi8(bytes, _mm256_loadu_si256((void *)term->picks));
            sum = _mm256_add_ps(
                sum, _mm256_mul_ps(_mm256_cvtepi32_ps(bytes), _mm256_loadu_ps(term->weights)));
        }
        _mm256_storeu_ps(shrunk + 8 * group, sum);
    }
}

/* `scratch` has room for 18 floats per group. */
AVX2 static inline void shrink(const shrink_plan *plan, const uint8_t *source, uint8_t *target,
                               float *scratch) {
    ptrdiff_t width = 8 * plan->groups;
    float *shrunk = scratch, *sums = shrunk + width;
    uint8_t *rounded = (uint8_t *)(sums + width);
    memset(sums, 0, width * sizeof(float));
    for (const row_term *term = plan->rows, *end = term + plan->row_terms; term < end; term++) {
        if (term == plan->rows || term[-1].source != term->source)
            shrink_row(plan, source + term->source * plan->source_width, shrunk);
        int last = term + 1 == end || term[1].target != term->target;
        __m256 weight = _mm256_set1_ps(term->weight);
        for (ptrdiff_t i = 0; i < width; i += 8) {
            __m256 sum = _mm256_add_ps(_mm256_loadu_ps(sums + i),
                                       _mm256_mul_ps(weight, _mm256_loadu_ps(shrunk + i)));
            _mm256_storeu_ps(sums + i, last ? _mm256_setzero_ps() : sum);
            if (last) {
                __m256i whole = _mm256_cvtps_epi32(sum);
                store_eight(rounded + i, _mm256_castsi256_si128(whole),
                            _mm256_extracti128_si256(whole, 1));
            }
        }
        if (last) memcpy(target + term->target * plan->target_width, rounded, plan->target_width);
    }
}

#elif defined(ON_ARM64)
#include <arm_neon.h>
#define has_kernels() 1
#define gray_in_eights(rgb, count, gray) 0

static inline void shrink_row(const shrink_plan *plan, const uint8_t *row, float *shrunk) {
    for (ptrdiff_t half = 0; half < 2 * plan->groups; half++) {
        const column_term *term = plan->columns + half / 2 * plan->terms;
        ptrdiff_t first = 4 * (half % 2);
        float32x4_t sum = vdupq_n_f32(0);
        for (const column_term *end = term + plan->terms; term < end; term++) {
            uint8x16_t window = vld1q_u8(row + term->windows[half % 2]);
            uint8x16_t bytes = vqtbl1q_u8(window, vld1q_u8(term->picks[first]));
            float32x4_t values = vcvtq_f32_u32(vreinterpretq_u32_u8(bytes));
            sum = vfmaq_f32(sum, values, vld1q_f32(term->weights + first));
        }
        vst1q_f32(shrunk + 4 * half, sum);
    }
}

/* `scratch` has room for 18 floats per group. */
static inline void shrink(const shrink_plan *plan, const uint8_t *source, uint8_t *target,
                          float *scratch) {
    ptrdiff_t width = 8 * plan->groups;
    float *shrunk = scratch, *sums = shrunk + width;
    uint8_t *rounded = (uint8_t *)(sums + width);
    memset(sums, 0, width * sizeof(float));
    for (const row_term *term = plan->rows, *end = term + plan->row_terms; term < end; term++) {
        if (term == plan->rows || term[-1].source != term->source)
            shrink_row(plan, source + term->source * plan->source_width, shrunk);
        for (ptrdiff_t i = 0; i < width; i += 4) {
            float32x4_t sum = vfmaq_n_f32(vld1q_f32(sums + i), vld1q_f32(shrunk + i), term->weight);
            vst1q_f32(sums + i, sum);
        }
        if (term + 1 < end && term[1].target == term->target) continue;
        for (ptrdiff_t i = 0; i < width; i += 8) {
            uint16x4_t low = vqmovun_s32(vcvtnq_s32_f32(vld1q_f32(sums + i)));
            uint16x4_t high = vqmovun_s32(vcvtnq_s32_f32(vld1q_f32(sums + i + 4)));
            vst1_u8(rounded + i, vqmovn_u16(vcombine_u16(low, high)));
        }
        memcpy(target + term->target * plan->target_width, rounded, plan->target_width);
        memset(sums, 0, width * sizeof(float));
    }
}

#else
#define has_kernels() 0
#define gray_in_eights(rgb, count, gray) 0
#define shrink(plan, source, target, scratch) ((void)0)
#endif
#endif
