/* Documents that are all here, each in one call. These can only say that one passes: whatever
 * else they meet is left for a scanner that Python drives. scan/json/whole.py is the reference. */
#ifndef LIMITS_WHOLE_H
#define LIMITS_WHOLE_H

#include <string.h>

#include "scanner.h"

#define MOST_SPANS 64

/* The watched values, in the order in which they open. An end of 0 is one that is still open. */
typedef struct {
    struct {
        int node;
        int64_t start, end;
    } items[MOST_SPANS];
    size_t count;
} Spans;

/* False at an event that `spans` has no room for. Without `spans`, that is any. */
static inline bool passes_loaded(Scanner *s, Spans *spans)
{
    for (int kind; (kind = scanner_run(s)) != NOTHING;) {
        if (!spans || kind > CLOSE || (kind == OPEN && spans->count == MOST_SPANS))
            return false;
        size_t last = kind == OPEN ? spans->count++ : spans->count - 1;
        if (kind == OPEN) {
            spans->items[last].node = s->event.index;
            spans->items[last].start = s->event.offset, spans->items[last].end = 0;
        } else {
            while (spans->items[last].end)
                last--;
            spans->items[last].end = s->event.offset;
        }
    }
    return true;
}

/* Whether these are the last bytes of a document that passes. */
static inline bool passes_rest(Scanner *s, const uint8_t *data, size_t length, Spans *spans)
{
    scanner_load(s, data, length);
    if (!passes_loaded(s, spans))
        return false;
    scanner_finish(s);
    return passes_loaded(s, spans);
}

/* The twin of json_cost in scan/cost.py. */
static inline int64_t json_cost(int64_t size, const int64_t *tally)
{
    return size * (3 + 4 * (tally[WIDEST] ? tally[WIDEST] : 1)) / 2 + 28 * tally[VALUES] +
           36 * tally[STRINGS] + 84 * tally[CONTAINERS] + 74 * tally[MEMBERS];
}

typedef struct {
    int64_t bytes, lines, records, values, longest;
} Lines;

/* Whole lines from `data`, up to the first that is too long or doesn't pass; that one leaves no
 * trace. A slot whose peak isn't negative starts again on each line. `spare` is as long as `tally`. */
static inline Lines cross_lines(Scanner *s, int64_t *tally, int64_t *peaks, int64_t *spare, size_t node,
                                const uint8_t *data, size_t size, int64_t max_line, int64_t most_records)
{
    Lines done = {0};
    size_t slots = s->program->slot_count;
    for (const uint8_t *at = data, *end; (end = memchr(at, '\n', size - (size_t)done.bytes)); at = end + 1) {
        int64_t length = end - at - (end > at && end[-1] == '\r');
        if (length) {
            memcpy(spare, tally, slots * sizeof *tally);
            scanner_restart(s, spare, node);
            if (length > max_line || done.records >= most_records || !passes_rest(s, at, (size_t)length, NULL))
                break;
            done.records++, done.values += spare[VALUES];
            done.longest = length > done.longest ? length : done.longest;
            for (size_t slot = 0; slot < slots; slot++) {
                tally[slot] = peaks[slot] < 0 ? spare[slot] : 0;
                if (peaks[slot] >= 0 && spare[slot] > peaks[slot])
                    peaks[slot] = spare[slot];
            }
        }
        done.lines++, done.bytes = end + 1 - data;
    }
    return done;
}

#endif
