/* Crossing the plain part of a string: ASCII other than a control, a quote or a backslash. */
#ifndef LIMITS_CROSS_H
#define LIMITS_CROSS_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <emmintrin.h>
#define HAVE_SSE2 1
#else
#define HAVE_SSE2 0
#endif

/* The widest instructions that a scanner may use. */
enum { WORDS, SSE2, AVX2, AVX512 };

static inline int best_vectors(void)
{
#if HAVE_SSE2
    bool has_all = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
                   __builtin_cpu_supports("popcnt");
    /* The processors before VBMI2 slow all their work down to run AVX-512. */
    bool has_more = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi2");
    return !has_all ? SSE2 : has_more ? AVX512 : AVX2;
#else
    return WORDS;
#endif
}

static inline bool is_plain(uint8_t byte)
{
    return byte >= 0x20 && byte < 0x80 && byte != '"' && byte != '\\';
}

/* Eight bytes at a time, for any processor and byte order. */
static inline const uint8_t *cross_words(const uint8_t *at, const uint8_t *end)
{
    const uint64_t ones = 0x0101010101010101u;
    for (; end - at >= 8; at += 8) {
        uint64_t word;
        memcpy(&word, at, 8);
        /* Among ASCII bytes, a subtraction sets a top bit only if some byte borrowed. */
        uint64_t control = word - ones * 0x20;
        uint64_t quote = (word ^ ones * '"') - ones;
        uint64_t backslash = (word ^ ones * '\\') - ones;
        if ((word | control | quote | backslash) & ones * 0x80)
            break;
    }
    while (at < end && is_plain(*at))
        at++;
    return at;
}

#if HAVE_SSE2
/* 0xFF for each of 16 bytes that isn't plain. Flipping bit 1 moves the quote (0x22) next to
 * the controls, so one signed comparison finds it, them, and the bytes from 0x80. */
static inline __m128i unplain(const uint8_t *at)
{
    __m128i bytes = _mm_loadu_si128((const __m128i *)at);
    __m128i low = _mm_cmplt_epi8(_mm_xor_si128(bytes, _mm_set1_epi8(2)), _mm_set1_epi8(0x21));
    return _mm_or_si128(low, _mm_cmpeq_epi8(bytes, _mm_set1_epi8('\\')));
}

static inline uint64_t bits(__m128i marks)
{
    return (uint64_t)_mm_movemask_epi8(marks);
}
#endif

/* The first byte in [at, end) that isn't plain, or end. */
static inline const uint8_t *cross(const uint8_t *at, const uint8_t *end, bool vectors)
{
#if HAVE_SSE2
    while (vectors && end - at >= 16) {
        uint64_t found = bits(unplain(at));
        if (found)
            return at + __builtin_ctzll(found);
        /* Most strings ended above. This one is long, so stride. */
        for (at += 16; end - at >= 64; at += 64) {
            __builtin_prefetch((const void *)((uintptr_t)at + 2048)); /* it never faults */
            __m128i a = unplain(at), b = unplain(at + 16), c = unplain(at + 32), d = unplain(at + 48);
            if (_mm_movemask_epi8(_mm_or_si128(_mm_or_si128(a, b), _mm_or_si128(c, d))))
                return at + __builtin_ctzll(bits(a) | bits(b) << 16 | bits(c) << 32 | bits(d) << 48);
        }
    }
#else
    (void)vectors;
#endif
    return cross_words(at, end);
}

#endif
