/* The JSON scanner in C. scan/json/python.py is the reference, and its docstring says
 * what both must report; this twin keeps the same names. Nothing here knows Python.
 *
 * Safety rests on two things. module.c checks every slot and node index when it builds
 * a Program, so they are trusted here; and input is only read below `end`.
 */
#ifndef LIMITS_SCANNER_H
#define LIMITS_SCANNER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* As in rules/table.py and scan/json/events.py. */
enum { NO_CAP, VALUES, DEPTH, NUMBER, KEY, STRINGS, CONTAINERS, MEMBERS, WIDEST, FIXED_SLOTS };
enum { STRING = 1, ARRAY = 2, OBJECT = 4, WORD = 8 };
enum { NOTHING, OPEN, CLOSE, OVER, SHAPE, MALFORMED, NO_MEMORY };
#define KEY_SHOWN 72
#define UNLIMITED ((int64_t)1 << 62)

/* What comes next. */
enum { VALUE, FIRST_ITEM, NEXT_KEY, FIRST_KEY, COLON, COMMA, IN_STRING, IN_KEY, IN_WORD };

typedef struct {
    uint8_t *text;
    size_t length;
    int node;
} Key;

typedef struct {
    int *slots;
    size_t count;
} Slots;

typedef struct {
    int shapes, watched, bytes_cap, chars_cap, json_cap, items_cap, item, other_key;
    Slots totals, counts;
    Key *keys; /* sorted by length, then by bytes */
    size_t key_count;
} Node;

typedef struct {
    Node *nodes;
    int64_t *maxima;
    size_t node_count, slot_count, key_room;
    int vectors; /* as in cross.h */
} Program;

/* max_json_bytes: the compact offset where the tightest open cap runs out, that cap's
 * slot and depth, and the compact offset where the innermost capped value began. */
typedef struct {
    int64_t stop, start;
    size_t depth;
    int slot;
} Meter;

typedef struct {
    const Node *node;
    int64_t count, room;
    size_t key_length; /* the key itself is at keys + depth * key_room */
    Meter outer;       /* to restore at its end, if the node has a json_cap */
    uint8_t closer;    /* 0 for the frame around the root */
} Frame;

typedef struct {
    int kind, index;
    int64_t offset;
    size_t depth; /* the length of the path to the value */
} Event;

typedef struct {
    const Program *program;
    int64_t *tally;
    const Node *node; /* of the value being read, or of the next one */
    int state;

    Frame *frames; /* frames[depth] is the open container */
    uint8_t *keys;
    size_t depth, capacity;

    const uint8_t *data, *at, *end; /* the chunk */
    int64_t base;                   /* the offset of data[0] */
    bool final;

    /* The token being read. */
    int64_t bytes, chars;
    bool after_high; /* the last unit was an escaped high surrogate */
    uint8_t carry[6]; /* the start of a unit that the chunk's end cut */
    size_t carried;
    int word;
    const char *literal;

    int64_t dropped; /* what compact JSON would leave out so far */
    Meter meter, outside_scalar;

    Event event;
} Scanner;

/* `scanner` must be zeroed. False if out of memory; call scanner_free either way. */
bool scanner_init(Scanner *scanner, const Program *program, int64_t *tally, size_t node);
void scanner_free(Scanner *scanner);

/* Begin another document, with the memory that it has. */
void scanner_restart(Scanner *scanner, int64_t *tally, size_t node);

/* `data` must stay alive until the next scanner_load or scanner_finish. */
void scanner_load(Scanner *scanner, const uint8_t *data, size_t length);
void scanner_finish(Scanner *scanner);

/* Scan up to the next event, or to the end of the chunk (NOTHING). Returns its kind. */
int scanner_run(Scanner *scanner);

/* Helpers for the three files that make up the scanner. A function that returns bool
 * says whether to go on; if not, it has set the event. */

static inline int64_t offset_of(const Scanner *s, const uint8_t *at)
{
    return s->base + (at - s->data);
}

static inline bool report(Scanner *s, int kind, int64_t offset, int index, size_t depth)
{
    s->event = (Event){.kind = kind, .index = index, .offset = offset, .depth = depth};
    return false;
}

static inline void peak(Scanner *s, int slot, int64_t measure)
{
    if (slot != NO_CAP && measure > s->tally[slot])
        s->tally[slot] = measure;
}

/* How many more bytes of compact JSON fit, from `offset` on. */
static inline int64_t json_room(const Scanner *s, int64_t offset)
{
    return s->meter.stop - (offset - s->dropped);
}

static inline bool fits_json(Scanner *s, int64_t offset, int64_t size)
{
    return size <= json_room(s, offset) || report(s, OVER, offset, s->meter.slot, s->meter.depth);
}

#endif
