/* block_loop.h, with a block in two AVX2 registers. */
#include "blocks.h"

#if HAVE_SSE2
#include <immintrin.h>

#define WIDE __attribute__((target("avx2,bmi,popcnt")))
#define MEASURE_BLOCKS measure_blocks_avx2

typedef struct {
    __m256i low, high;
} Block, Marks;

WIDE static inline Block load(const uint8_t *at)
{
    return (Block){_mm256_loadu_si256((const __m256i *)at),
                   _mm256_loadu_si256((const __m256i *)(at + 32))};
}

WIDE static inline Mask mask(Marks b)
{
    return (uint32_t)_mm256_movemask_epi8(b.low) | (Mask)(uint32_t)_mm256_movemask_epi8(b.high) << 32;
}

WIDE static inline Marks is(Block b, uint8_t byte)
{
    __m256i all = _mm256_set1_epi8((char)byte);
    return (Block){_mm256_cmpeq_epi8(b.low, all), _mm256_cmpeq_epi8(b.high, all)};
}

WIDE static inline Marks below(Block b, uint8_t byte)
{
    __m256i all = _mm256_set1_epi8((char)byte);
    return (Block){_mm256_cmpgt_epi8(all, b.low), _mm256_cmpgt_epi8(all, b.high)};
}

WIDE static inline Marks between(Block b, uint8_t first, uint8_t last)
{
    __m256i shift = _mm256_set1_epi8((char)(0x80 - first));
    Block moved = {_mm256_add_epi8(b.low, shift), _mm256_add_epi8(b.high, shift)};
    return below(moved, (uint8_t)(0x81 + last - first));
}

WIDE static inline Marks either(Marks a, Marks b)
{
    return (Block){_mm256_or_si256(a.low, b.low), _mm256_or_si256(a.high, b.high)};
}

WIDE static inline Block lowered(Block b)
{
    __m256i bit = _mm256_set1_epi8(0x20);
    return either(b, (Block){bit, bit});
}

WIDE static inline Mask top_bits(Block b)
{
    return mask(b);
}

#include "block_loop.h"
#endif
