/* The C scanner alone, far faster than the Python targets can go. Its report must
 * not depend on chunking or on the vector path. The first eight bytes set caps and chunk size. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "cross.h"
#include "scanner.h"

enum { BYTES = FIXED_SLOTS, CHARS, JSON, ITEMS, TOTAL, COUNT, SLOTS };

static int totals[] = {TOTAL}, counts[] = {COUNT};
static Key keys[] = {{(uint8_t *)"a", 1, 2}, {(uint8_t *)"b", 1, 3}, {(uint8_t *)"😀", 4, 4}};
static Node nodes[] = {
    {.shapes = 7},
    {.shapes = 7, .items_cap = ITEMS, .item = 1, .other_key = 1, .keys = keys, .key_count = 3},
    {.shapes = STRING, .bytes_cap = BYTES, .chars_cap = CHARS, .totals = {totals, 1}},
    {.shapes = 7, .json_cap = JSON, .item = 3, .other_key = 1, .counts = {counts, 1}},
    {.shapes = 7, .watched = 1},
};

/* A digest of every event, the keys on its path, and the tally. */
static uint64_t scan(const Program *program, const uint8_t *data, size_t size, size_t step)
{
    int64_t tally[SLOTS] = {0};
    uint64_t digest = 0;
    Scanner s = {0};
    if (!scanner_init(&s, program, tally, 1))
        abort();
    for (size_t at = 0, length = 1; length && s.event.kind <= CLOSE; at += length) {
        length = size - at < step ? size - at : step;
        uint8_t *chunk = memcpy(malloc(length), data + at, length); /* exact, for ASan */
        length ? scanner_load(&s, chunk, length) : scanner_finish(&s);
        for (int kind = OPEN; kind <= CLOSE && (kind = scanner_run(&s));) {
            digest = digest * 31 + (uint64_t)(s.event.offset << 16 | s.event.index << 4 | kind);
            assert(s.event.depth <= s.depth);
            for (size_t depth = 1; depth <= s.event.depth; depth++)
                for (size_t i = 0; i < s.frames[depth].key_length && i < KEY_SHOWN; i++)
                    digest = digest * 31 + s.keys[depth * program->key_room + i];
        }
        free(chunk);
    }
    scanner_free(&s);
    for (int slot = 0; slot < SLOTS; slot++)
        digest = digest * 31 + (uint64_t)tally[slot];
    return digest;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const int capped[] = {NUMBER, KEY, BYTES, CHARS, JSON, ITEMS, TOTAL};
    if (size < 8)
        return -1;
    int64_t maxima[SLOTS];
    for (int slot = 0; slot < SLOTS; slot++)
        maxima[slot] = UNLIMITED;
    maxima[DEPTH] = 40, maxima[VALUES] = 200, maxima[COUNT] = 20;
    for (int i = 0; i < 7; i++)
        maxima[capped[i]] = data[i] < 'z' ? data[i] : 1000; /* the vector paths need room */
    Program program = {nodes, maxima, sizeof nodes / sizeof *nodes, SLOTS, KEY_SHOWN + 4, best_vectors()};
    uint64_t whole = scan(&program, data + 8, size - 8, size);
    assert(whole == scan(&program, data + 8, size - 8, 1u + data[7] % 100));
    while (program.vectors--)
        assert(whole == scan(&program, data + 8, size - 8, size));
    return 0;
}
