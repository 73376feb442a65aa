/* The structure of a document: containers, members, and where values open and close. */
#include "scanner.h"

#include <stdlib.h>

#include "text.h"
#include "words.h"

#define SHORT_KEY 32
_Static_assert(SHORT_KEY <= KEY_SHOWN, "a key's room is at least KEY_SHOWN");

/* The kind of value that a byte opens, or 0. */
static const uint8_t KINDS[256] = {
    ['"'] = STRING, ['['] = ARRAY, ['{'] = OBJECT, ['-'] = WORD,
    ['t'] = WORD,   ['f'] = WORD,  ['n'] = WORD,   ['N'] = WORD, ['I'] = WORD,
    ['0'] = WORD, WORD, WORD, WORD, WORD, WORD, WORD, WORD, WORD, WORD,
};

static bool grow(Scanner *s)
{
    size_t capacity = s->capacity ? 2 * s->capacity : 8;
    if (capacity > SIZE_MAX / (sizeof(Frame) + s->program->key_room))
        return false;
    Frame *frames = realloc(s->frames, capacity * sizeof(Frame));
    if (frames)
        s->frames = frames;
    uint8_t *keys = frames ? realloc(s->keys, capacity * s->program->key_room) : NULL;
    if (keys)
        s->keys = keys, s->capacity = capacity;
    return keys != NULL;
}

bool scanner_init(Scanner *s, const Program *program, int64_t *tally, size_t node)
{
    s->program = program;
    if (!grow(s))
        return false;
    scanner_restart(s, tally, node);
    return true;
}

void scanner_restart(Scanner *s, int64_t *tally, size_t node)
{
    s->tally = tally, s->node = &s->program->nodes[node], s->state = VALUE;
    s->data = s->at = s->end = (const uint8_t *)"";
    s->base = s->dropped = 0, s->depth = s->carried = 0, s->final = false;
    s->meter = (Meter){.stop = UNLIMITED}, s->event.kind = NOTHING;
    s->frames[0] = (Frame){.node = s->program->nodes, .room = UNLIMITED};
}

void scanner_free(Scanner *s)
{
    free(s->frames);
    free(s->keys);
}

void scanner_load(Scanner *s, const uint8_t *data, size_t length)
{
    s->base += s->end - s->data;
    s->data = s->at = data, s->end = data + length;
}

void scanner_finish(Scanner *s)
{
    /* A word ends only at another byte. */
    scanner_load(s, (const uint8_t *)" ", s->state == IN_WORD);
    s->final = true;
}

static inline int index_of(const Scanner *s, const Node *node)
{
    return (int)(node - s->program->nodes);
}

static inline const Node *member_node(const Scanner *s, const Frame *frame)
{
    const uint8_t *text = key_at(s, s->depth);
    size_t length = frame->key_length, low = 0, high = frame->node->key_count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        const Key *key = &frame->node->keys[middle];
        int order = length == key->length ? memcmp(text, key->text, length)
                                          : length < key->length ? -1 : 1;
        if (order == 0)
            return &s->program->nodes[key->node];
        if (order < 0)
            high = middle;
        else
            low = middle + 1;
    }
    return &s->program->nodes[frame->node->other_key];
}

/* Step over one byte of punctuation. */
static inline bool step(Scanner *s, int state)
{
    if (!fits_json(s, offset_of(s, s->at), 1))
        return false;
    s->at++, s->state = state;
    return true;
}

static inline bool close_value(Scanner *s, const Node *node, const Meter *outer)
{
    int64_t offset = offset_of(s, s->at);
    if (node->json_cap) {
        peak(s, node->json_cap, offset - s->dropped - s->meter.start);
        s->meter = *outer;
    }
    return !node->watched || report(s, CLOSE, offset, index_of(s, node), s->depth);
}

static inline bool open_value(Scanner *s, int kind)
{
    const int64_t *maxima = s->program->maxima;
    const Node *node = s->node;
    Frame *frame = &s->frames[s->depth];
    size_t depth = s->depth;
    int64_t *tally = s->tally, offset = offset_of(s, s->at);
    bool container = kind & (ARRAY | OBJECT);

    frame->count += frame->closer == ']';
    if (++tally[VALUES] > maxima[VALUES])
        return report(s, OVER, offset, VALUES, depth);
    tally[STRINGS] += kind == STRING;
    for (size_t i = 0; i < node->counts.count && *s->at != 'n'; i++)
        if (++tally[node->counts.slots[i]] > maxima[node->counts.slots[i]])
            return report(s, OVER, offset, node->counts.slots[i], depth);
    if (container && (int64_t)depth >= maxima[DEPTH])
        return report(s, OVER, offset, DEPTH, depth);
    if (kind != WORD && !(node->shapes & kind))
        return report(s, SHAPE, offset, index_of(s, node), depth);
    if (frame->count > frame->room)
        return report(s, OVER, offset, frame->node->items_cap, depth - 1);
    if (node->json_cap) {
        s->outside_scalar = s->meter;
        s->meter.start = offset - s->dropped;
        if (maxima[node->json_cap] <= s->meter.stop - s->meter.start) {
            s->meter.stop = s->meter.start + maxima[node->json_cap];
            s->meter.slot = node->json_cap, s->meter.depth = depth;
        }
    }
    if (!fits_json(s, offset, 1))
        return false;

    if (container) {
        if (depth + 1 == s->capacity && !grow(s))
            return report(s, NO_MEMORY, offset, 0, 0);
        tally[CONTAINERS]++;
        peak(s, DEPTH, (int64_t)++s->depth);
        s->frames[s->depth] = (Frame){
            .node = node,
            .room = maxima[node->items_cap],
            .outer = s->outside_scalar,
            .closer = kind == ARRAY ? ']' : '}',
        };
        s->node = &s->program->nodes[node->item];
        s->state = kind == ARRAY ? FIRST_ITEM : FIRST_KEY;
    } else {
        s->bytes = s->chars = 0, s->after_high = false, s->word = START;
        s->state = kind == STRING ? IN_STRING : IN_WORD;
    }
    s->at += kind != WORD;
    return !node->watched || report(s, OPEN, offset, index_of(s, node), depth);
}

static inline bool open_key(Scanner *s, Frame *frame)
{
    s->tally[MEMBERS]++;
    if (++frame->count > frame->room)
        return report(s, OVER, offset_of(s, s->at), frame->node->items_cap, s->depth - 1);
    frame->key_length = 0;
    s->bytes = s->chars = 0, s->after_high = false;
    if (!step(s, IN_KEY))
        return false;
    /* Most keys are short and plain, with the colon right behind them. */
    if (s->end - s->at < SHORT_KEY + 2)
        return true;
    const uint8_t *quote = cross(s->at, s->at + SHORT_KEY, s->program->vectors);
    int64_t length = quote - s->at;
    if (quote[0] == '"' && quote[1] == ':' && length <= s->program->maxima[KEY] &&
        length + 2 <= json_room(s, offset_of(s, s->at))) {
        memcpy(key_at(s, s->depth), s->at, SHORT_KEY); /* a fixed size needs no call */
        frame->key_length = (size_t)length;
        peak(s, KEY, length);
        s->node = member_node(s, frame);
        s->at = quote + 2, s->state = VALUE;
    }
    return true;
}

/* Go on with the string, key or word that is open. */
static inline bool read_token(Scanner *s)
{
    bool word = s->state == IN_WORD, key = s->state == IN_KEY;
    if (!(word ? read_word(s) : read_units(s)))
        return false;
    if (s->at == s->end)
        return true;
    if (word) {
        s->state = COMMA;
    } else if (!step(s, key ? COLON : COMMA)) {
        return false;
    } else if (key) {
        peak(s, KEY, s->bytes);
        s->node = member_node(s, &s->frames[s->depth]);
        return true;
    } else {
        peak(s, s->node->bytes_cap, s->bytes);
        peak(s, s->node->chars_cap, s->chars);
    }
    return close_value(s, s->node, &s->outside_scalar);
}

static inline bool is_space(uint8_t byte)
{
    return byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t';
}

/* Take the byte that stands between tokens, or that starts one. */
static inline bool read_byte(Scanner *s)
{
    Frame *frame = &s->frames[s->depth];
    uint8_t byte = *s->at;
    int state = s->state;
    if (state <= FIRST_ITEM && KINDS[byte])
        return open_value(s, KINDS[byte]);
    if (byte == ',' && state == COMMA && frame->closer) {
        s->node = &s->program->nodes[frame->node->item];
        return step(s, frame->closer == '}' ? NEXT_KEY : VALUE) &&
               (frame->closer == '}' || cross_numbers(s, frame));
    }
    if (byte == '"' && (state == NEXT_KEY || state == FIRST_KEY))
        return open_key(s, frame);
    if (byte == ':' && state == COLON)
        return step(s, VALUE);
    if (is_space(byte)) {
        const uint8_t *after = s->at + 1;
        while (after < s->end && is_space(*after))
            after++;
        s->dropped += after - s->at, s->at = after;
        return true;
    }
    bool may_close = state == COMMA || state == FIRST_ITEM || state == FIRST_KEY;
    if (!byte || byte != frame->closer || !may_close)
        return report(s, MALFORMED, offset_of(s, s->at), 0, 0);
    if (!step(s, COMMA))
        return false;
    peak(s, frame->node->items_cap, frame->count);
    s->depth--;
    return close_value(s, frame->node, &frame->outer);
}

int scanner_run(Scanner *s)
{
    if (s->event.kind > CLOSE)
        return s->event.kind;
    while (s->at < s->end)
        if (!(s->state >= IN_STRING ? read_token(s) : read_byte(s)))
            return s->event.kind;
    if (s->final && (s->state != COMMA || s->depth)) {
        report(s, MALFORMED, s->base, 0, 0);
        return MALFORMED;
    }
    return NOTHING;
}
