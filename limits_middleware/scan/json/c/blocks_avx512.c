/* block_loop.h, with a block in one AVX-512 register. */
#include "blocks.h"

#if HAVE_SSE2
#include <immintrin.h>

#define WIDE __attribute__((target("avx512bw,bmi,popcnt")))
#define MEASURE_BLOCKS measure_blocks_avx512

typedef __m512i Block;
typedef Mask Marks;

WIDE static inline Block load(const uint8_t *at)
{
    return _mm512_loadu_si512(at);
}

WIDE static inline Mask mask(Marks marks)
{
    return marks;
}

WIDE static inline Marks is(Block b, uint8_t byte)
{
    return _mm512_cmpeq_epi8_mask(b, _mm512_set1_epi8((char)byte));
}

WIDE static inline Marks below(Block b, uint8_t byte)
{
    return _mm512_cmplt_epi8_mask(b, _mm512_set1_epi8((char)byte));
}

WIDE static inline Marks between(Block b, uint8_t first, uint8_t last)
{
    return below(_mm512_add_epi8(b, _mm512_set1_epi8((char)(0x80 - first))), (uint8_t)(0x81 + last - first));
}

WIDE static inline Marks either(Marks a, Marks b)
{
    return a | b;
}

WIDE static inline Block lowered(Block b)
{
    return _mm512_or_si512(b, _mm512_set1_epi8(0x20));
}

WIDE static inline Mask top_bits(Block b)
{
    return _mm512_movepi8_mask(b);
}

#include "block_loop.h"
#endif
