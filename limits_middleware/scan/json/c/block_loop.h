/* The body of measure_blocks_*, for the file that includes it to compile with its own instructions.
 *
 * That file defines WIDE, MEASURE_BLOCKS, a Block with load(), top_bits() and lowered(), and Marks
 * with is(), below(), between(), either() and mask(). below() compares bytes as signed, so those
 * from 0x80 come first. A unit belongs to the block where it starts, and may hang over its end.
 */

WIDE static inline Mask hex_digits(const uint8_t *at)
{
    Block b = load(at);
    return mask(either(between(b, '0', '9'), between(lowered(b), 'a', 'f')));
}

WIDE static inline int64_t count(Mask m)
{
    return __builtin_popcountll(m);
}

/* A property of the bytes that are `by` further on, given its masks here and 3 bytes on. */
static inline Mask ahead(Mask here, Mask there, int by)
{
    return here >> by | there << (3 - by);
}

/* The backslashes that start an escape: the first, third and so on of each run. The subtraction
 * borrows along each run, which fits the alternating pattern to where that run starts. */
static inline Mask escape_starts(Mask backslashes)
{
    const Mask odd = 0xAAAAAAAAAAAAAAAAu;
    return (((backslashes << 1 | odd) - backslashes) ^ odd) & backslashes;
}

/* What a block has of one kind of unit. Each mask marks where such units start. */
typedef struct {
    Mask doubt;        /* those that we can't vouch for */
    Mask inside, over; /* the bytes that follow a start: in this block, and in the next */
    Mask wide, astral; /* past U+00FF; past U+FFFF */
} Units;

typedef struct {
    Units units;
    Mask two, three, four; /* sequences of at least so many bytes */
} Utf8;

WIDE static inline Utf8 find_utf8(const uint8_t *at, Block here, Mask high)
{
    Mask tail = mask(below(here, 0xC0)), last_tail = mask(below(load(at + 3), 0xC0));
    Mask two = high & ~tail, three = high & ~mask(below(here, 0xE0)), four = 0;
    Mask doubt = tail | (two & ~ahead(tail, last_tail, 1)) | (three & ~ahead(tail, last_tail, 2));
    Mask unusual = mask(either(either(between(here, 0xC0, 0xC1), is(here, 0xE0)), between(here, 0xF0, 0xFF)));
    if (unusual) { /* these may be overlong, or past the last code point */
        Block next = load(at + 1);
        Mask low_next = mask(below(next, 0x90));
        four = (mask(is(here, 0xF0)) & ~low_next) | mask(between(here, 0xF1, 0xF3)) |
               (mask(is(here, 0xF4)) & low_next);
        doubt |= unusual & ~(four & last_tail) & ~(mask(is(here, 0xE0)) & ~mask(below(next, 0xA0)));
    }
    Units units = {doubt, two << 1 | three << 2 | four << 3, two >> 63 | three >> 62 | four >> 61,
                   high & ~mask(below(here, 0xC4)), four};
    return (Utf8){units, two, three, four};
}

/* Where the characters start, if the block has nothing but three-byte sequences that can't be
 * overlong, as most of a text in an Asian script does. Otherwise 0. */
WIDE static inline Mask only_three_bytes(const uint8_t *at, Block here, Mask hanging)
{
    Mask starts = mask(between(here, 0xE1, 0xEF)), tails = mask(below(here, 0xC0));
    Mask next_tails = (Mask)((at[BLOCK] & 0xC0) == 0x80) | (Mask)((at[BLOCK + 1] & 0xC0) == 0x80) << 1;
    Mask wrong = ~(starts | tails) | (tails ^ (hanging | starts << 1 | starts << 2)) |
                 ((starts >> 63 | starts >> 62) & ~next_tails);
    return wrong ? 0 : starts;
}

typedef struct {
    Units units;
    Mask simple, unicode;    /* like \n; like \u00e9 */
    Mask two_bytes, leading; /* of the latter: those below U+0800; high surrogates */
} Escapes;

/* `after_leading` marks where a high surrogate of the last block ends. */
WIDE static inline Escapes find_escapes(const uint8_t *at, Mask starts, Mask after_leading)
{
    Block next = load(at + 1);
    Mask u = starts & mask(is(next, 'u'));
    Escapes e = {{0, starts << 1, starts >> 63, 0, 0}, starts & ~u, u, 0, 0};
    if (e.simple)
        e.units.doubt = e.simple & ~mask(either(either(is(next, '"'), is(next, '\\')), is(next, 'n')));
    if (e.units.doubt)
        e.units.doubt &= ~mask(either(either(is(next, 't'), is(next, 'r')), either(is(next, 'b'), is(next, 'f'))));
    if (!u)
        return e;
    Mask hex = hex_digits(at + 2), last_hex = hex_digits(at + 5);
    e.units.doubt |= u & ~(hex & ahead(hex, last_hex, 1) & ahead(hex, last_hex, 2) & last_hex);
    e.units.inside |= u << 2 | u << 3 | u << 4 | u << 5;
    e.units.over |= u >> 62 | u >> 61 | u >> 60 | u >> 59;
    e.units.wide = u;
    Block first = load(at + 2), second = load(at + 3);
    Mask zero = u & mask(is(first, '0')), d = u & mask(is(lowered(first), 'd'));
    if (zero | d) {
        Mask latin = zero & mask(is(second, '0')), under_eight = mask(below(second, '8'));
        e.units.doubt |= latin & mask(below(load(at + 4), '8')); /* ASCII has sizes of its own */
        e.units.wide &= ~latin, e.two_bytes = zero & under_eight;
        e.leading = d & ~under_eight & mask(below(lowered(second), 'c'));
        e.units.astral = d & ~under_eight & ~e.leading & (e.leading << 6 | after_leading);
    }
    return e;
}

WIDE const uint8_t *MEASURE_BLOCKS(Measure *m, const uint8_t *at, const uint8_t *limit)
{
    const uint8_t *start = at;
    Mask hanging = 0, after_leading = m->after_high; /* what the last block left in this one */
    Mask stops = 0, any_wide = 0, any_astral = 0;
    int64_t tails = 0, simple = 0, unicode = 0, two_bytes = 0, pairs = 0;
    while (limit - at >= BLOCK_READS) {
        Block here = load(at);
        Mask high = top_bits(here), starts = ~high ? 0 : only_three_bytes(at, here, hanging);
        if (starts) {
            tails += 2 * count(starts), any_wide |= starts;
            at += BLOCK, hanging = starts >> 63 | starts >> 62, after_leading = 0;
            continue;
        }
        Mask backslashes = mask(is(here, '\\')) & ~hanging;
        Mask ends = mask(either(is(here, '"'), below(here, 0x20))) & ~high;
        Utf8 raw = high ? find_utf8(at, here, high) : (Utf8){0};
        Escapes e = backslashes ? find_escapes(at, escape_starts(backslashes), after_leading) : (Escapes){0};
        stops = (ends | raw.units.doubt | e.units.doubt) & ~(hanging | raw.units.inside | e.units.inside);
        Mask taken = (stops & -stops) - 1;
        if (high)
            tails += count(raw.two & taken) + count(raw.three & taken) + count(raw.four & taken);
        if (backslashes) {
            simple += count(e.simple & taken), unicode += count(e.unicode & taken);
            two_bytes += count(e.two_bytes & taken), pairs += count(e.units.astral & taken);
        }
        any_wide |= (raw.units.wide | e.units.wide) & taken;
        any_astral |= (raw.units.astral | e.units.astral) & taken;
        if (stops) {
            after_leading |= e.leading << 6;
            break;
        }
        at += BLOCK, hanging = raw.units.over | e.units.over, after_leading = e.leading >> 58;
    }
    int64_t into_block = stops ? __builtin_ctzll(stops) : count(hanging);
    int64_t written = at + into_block - start;
    /* Of a \uXXXX's six bytes, three are left, or two; of a pair's twelve, four. */
    int64_t compact = written - 3 * unicode - two_bytes - 2 * pairs;
    m->raw += written, m->compact += compact, m->bytes += compact - simple;
    m->chars += written - tails - simple - 5 * unicode - pairs;
    m->after_high = after_leading >> into_block & 1;
    uint32_t widest = any_astral ? 0x10000 : any_wide ? 0x100 : tails + unicode ? 0x80 : 0;
    m->widest = m->widest > widest ? m->widest : widest;
    return start + written;
}
