/* The inside of a string, 64 bytes at a time, for text that isn't plain ASCII. */
#ifndef LIMITS_BLOCKS_H
#define LIMITS_BLOCKS_H

#include "cross.h"

#define BLOCK 64
#define BLOCK_READS (BLOCK + 5) /* the last unit may be a \uXXXX */

typedef uint64_t Mask; /* a bit for each byte of a block */

/* Units, measured: raw bytes, unescaped bytes, code points and bytes as compact JSON. */
typedef struct {
    int64_t raw, bytes, chars, compact;
    uint32_t widest; /* a code point as wide as the widest; of a joined pair, only its low half */
    bool joined, after_high;
} Measure;

/* Each adds whole blocks from `at` to `m`, and returns where it stopped. It only ever counts units
 * that it is sure of: it stops before a quote or any other, and text.h then judges that one. */
const uint8_t *measure_blocks_avx2(Measure *m, const uint8_t *at, const uint8_t *limit);
const uint8_t *measure_blocks_avx512(Measure *m, const uint8_t *at, const uint8_t *limit);

#endif
