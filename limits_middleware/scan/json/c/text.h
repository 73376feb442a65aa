/* The inside of strings and keys. A unit is one character as written: UTF-8 or an escape. */
#ifndef LIMITS_TEXT_H
#define LIMITS_TEXT_H

#include "blocks.h"
#include "cross.h"
#include "scanner.h"

/* The length of the unit at `at`, judging by the `have` bytes of it that are here. */
static inline size_t unit_length(const uint8_t *at, size_t have)
{
    if (at[0] == '\\')
        return have > 1 && at[1] == 'u' ? 6 : 2;
    if (at[0] < 0xC2 || at[0] > 0xF4)
        return 1;
    return at[0] < 0xE0 ? 2 : at[0] < 0xF0 ? 3 : 4;
}

/* Both tables hold their value plus one, so that 0 means "not allowed". */
static const uint8_t HEX[256] = {
    ['0'] = 1,  2,  3,  4,  5,  6,  7, 8, 9, 10,
    ['A'] = 11, 12, 13, 14, 15, 16,
    ['a'] = 11, 12, 13, 14, 15, 16,
};
static const uint8_t ESCAPES[256] = {
    ['"'] = '"' + 1,  ['\\'] = '\\' + 1, ['/'] = '/' + 1,  ['b'] = '\b' + 1,
    ['f'] = '\f' + 1, ['n'] = '\n' + 1,  ['r'] = '\r' + 1, ['t'] = '\t' + 1,
};

/* The unit's code point, or a negative number. Surrogates pass, as in json.loads. */
static inline int32_t decode(const uint8_t *at, size_t length)
{
    if (at[0] == '\\') {
        if (length == 2)
            return ESCAPES[at[1]] - 1;
        int a = HEX[at[2]] - 1, b = HEX[at[3]] - 1, c = HEX[at[4]] - 1, d = HEX[at[5]] - 1;
        return (a | b | c | d) < 0 ? -1 : a << 12 | b << 8 | c << 4 | d;
    }
    if (length == 1)
        return is_plain(at[0]) ? at[0] : -1;
    int32_t code = at[0] & (0x7F >> length);
    for (size_t i = 1; i < length; i++) {
        if ((at[i] & 0xC0) != 0x80)
            return -1;
        code = code << 6 | (at[i] & 0x3F);
    }
    bool overlong = (length == 3 && code < 0x800) || (length == 4 && code < 0x10000);
    return overlong || code > 0x10FFFF ? -1 : code;
}

static inline void add_plain(Measure *m, int64_t count)
{
    m->raw += count, m->bytes += count, m->chars += count, m->compact += count;
    m->after_high = false;
}

static inline void add_unit(Measure *m, uint32_t code, size_t length)
{
    static const uint8_t ESCAPED_SIZE[0x80] = {
        6, 6, 6, 6, 6, 6, 6, 6, 2, 2, 2, 6, 2, 2, 6, 6,
        6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, ['"'] = 2, ['\\'] = 2,
    };
    m->raw += (int64_t)length;
    if (code < 0x80) {
        m->bytes++, m->chars++, m->compact += ESCAPED_SIZE[code] ? ESCAPED_SIZE[code] : 1;
    } else if (length == 6 && m->after_high && (code & 0xFC00) == 0xDC00) {
        m->bytes++, m->compact++, m->joined = true; /* its high half was counted as three */
    } else {
        int size = 2 + (code >= 0x800) + (code >= 0x10000);
        m->bytes += size, m->chars++, m->compact += size;
    }
    m->after_high = length == 6 && (code & 0xFC00) == 0xD800;
    if (code > m->widest)
        m->widest = code;
}

/* Measure valid units in [at, limit), up to the first quote or trouble. */
static inline Measure measure_run(const Scanner *s, const uint8_t *at, const uint8_t *limit)
{
    Measure m = {.after_high = s->after_high};
#if HAVE_SSE2
    const uint8_t *blocks_from = s->program->vectors >= AVX2 ? at : limit;
#endif
    while (at < limit && *at != '"') {
        const uint8_t *start = at;
        if (is_plain(*at)) {
            at = cross(at + 1, limit, s->program->vectors);
            add_plain(&m, at - start);
            continue;
        }
#if HAVE_SSE2
        if (at >= blocks_from && limit - at >= BLOCK_READS) {
            at = (s->program->vectors == AVX2 ? measure_blocks_avx2 : measure_blocks_avx512)(&m, at, limit);
            /* Where it stops again and again, going unit by unit is quicker. */
            blocks_from = at - start > 16 ? at + 1 : start + BLOCK;
            continue;
        }
#endif
        /* Asian scripts: three-byte sequences that can't be overlong. */
        while (limit - at >= 3 && (uint8_t)(at[0] - 0xE1) < 0x0F &&
               ((at[1] << 8 | at[2]) & 0xC0C0) == 0x8080)
            at += 3;
        if (at > start) {
            add_plain(&m, at - start);
            m.chars -= (at - start) / 3 * 2;
            m.widest = m.widest > 0x800 ? m.widest : 0x800;
            continue;
        }
        size_t length = unit_length(at, (size_t)(limit - at));
        int32_t code = length <= (size_t)(limit - at) ? decode(at, length) : -1;
        if (code < 0)
            break;
        add_unit(&m, (uint32_t)code, length);
        at += length;
    }
    return m;
}

static inline void commit(Scanner *s, const Measure *m)
{
    if (s->state == IN_STRING)
        for (size_t i = 0; i < s->node->totals.count; i++)
            s->tally[s->node->totals.slots[i]] += m->bytes;
    s->bytes += m->bytes;
    s->chars += m->chars;
    s->dropped += m->raw - m->compact;
    s->after_high = m->after_high;
    if (m->widest >= 0x80)
        peak(s, WIDEST, m->joined || m->widest > 0xFFFF ? 4 : m->widest > 0xFF ? 2 : 1);
}

static inline int64_t least(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

/* No measure of a unit exceeds its raw length, so this many raw bytes cross no cap. */
static inline int64_t safe_span(const Scanner *s)
{
    const int64_t *maxima = s->program->maxima;
    int64_t room = least(s->end - s->at, json_room(s, offset_of(s, s->at)));
    if (s->state == IN_KEY)
        return least(room, maxima[KEY] - s->bytes);
    for (size_t i = 0; i < s->node->totals.count; i++)
        room = least(room, maxima[s->node->totals.slots[i]] - s->tally[s->node->totals.slots[i]]);
    room = least(room, maxima[s->node->bytes_cap] - s->bytes);
    return least(room, maxima[s->node->chars_cap] - s->chars);
}

static inline uint8_t *key_at(const Scanner *s, size_t depth)
{
    return s->keys + depth * s->program->key_room;
}

static inline void keep_key(Scanner *s, const uint8_t *more, size_t length)
{
    Frame *frame = &s->frames[s->depth];
    size_t room = s->program->key_room - frame->key_length;
    length = length < room ? length : room;
    memcpy(key_at(s, s->depth) + frame->key_length, more, length);
    frame->key_length += length;
}

static void keep_key_unit(Scanner *s, uint32_t code, bool joined)
{
    Frame *frame = &s->frames[s->depth];
    if (frame->key_length == s->program->key_room)
        return;
    if (joined) { /* there was room, so the high half is the last three bytes */
        frame->key_length -= 3;
        const uint8_t *high = key_at(s, s->depth) + frame->key_length;
        code = 0x10000 + ((high[1] & 0x0Fu) << 16 | (high[2] & 0x3Fu) << 10 | (code & 0x3FF));
    }
    static const uint8_t LEADS[] = {0, 0, 0xC0, 0xE0, 0xF0};
    uint8_t encoded[4];
    size_t length = 1u + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    for (size_t i = length - 1; i > 0; i--, code >>= 6)
        encoded[i] = 0x80 | (code & 0x3F);
    encoded[0] = (uint8_t)(LEADS[length] | code);
    keep_key(s, encoded, length);
}

/* Check one unit against every cap, and count it. It waits in `carry` until it is whole. */
static bool take_unit(Scanner *s)
{
    do
        s->carry[s->carried++] = *s->at++;
    while (s->at < s->end && s->carried < unit_length(s->carry, s->carried));
    size_t length = s->carried;
    if (length < unit_length(s->carry, length))
        return true;
    s->carried = 0;

    const int64_t *maxima = s->program->maxima;
    const Node *node = s->node;
    int64_t offset = offset_of(s, s->at) - (int64_t)length;
    int32_t code = decode(s->carry, length);
    if (code < 0)
        return report(s, MALFORMED, offset, 0, 0);
    Measure m = {.after_high = s->after_high};
    add_unit(&m, (uint32_t)code, length);
    if (s->state == IN_KEY) {
        if (s->bytes + m.bytes > maxima[KEY])
            return report(s, OVER, offset, KEY, s->depth - 1);
    } else {
        for (size_t i = 0; i < node->totals.count; i++)
            if (s->tally[node->totals.slots[i]] + m.bytes > maxima[node->totals.slots[i]])
                return report(s, OVER, offset, node->totals.slots[i], s->depth);
        if (s->bytes + m.bytes > maxima[node->bytes_cap])
            return report(s, OVER, offset, node->bytes_cap, s->depth);
        if (s->chars + m.chars > maxima[node->chars_cap])
            return report(s, OVER, offset, node->chars_cap, s->depth);
    }
    if (!fits_json(s, offset, m.compact))
        return false;
    if (s->state == IN_KEY)
        keep_key_unit(s, (uint32_t)code, m.joined);
    commit(s, &m);
    return true;
}

/* Read up to the closing quote, or to the end of the chunk. */
static inline bool read_units(Scanner *s)
{
    while (s->at < s->end && (s->carried || *s->at != '"')) {
        Measure m = {0};
        int64_t span = s->carried ? 0 : safe_span(s);
        if (span > 0 && s->state == IN_KEY) {
            add_plain(&m, cross(s->at, s->at + span, s->program->vectors) - s->at);
            keep_key(s, s->at, (size_t)m.raw);
        } else if (span > 0) {
            m = measure_run(s, s->at, s->at + span);
        }
        if (m.raw) {
            commit(s, &m);
            s->at += m.raw;
        } else if (!take_unit(s)) {
            return false;
        }
    }
    return true;
}

#endif
