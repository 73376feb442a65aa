/* Numbers and literals ("words"), by the automaton of scan/json/words.py. */
#ifndef LIMITS_WORDS_H
#define LIMITS_WORDS_H

#include <string.h>

#include "cross.h"
#include "scanner.h"

/* In LITERAL, Scanner.literal is what remains to be read of it. */
enum { START, MINUS, ZERO, INT, POINT, DECIMALS, E, E_SIGN, EXPONENT, LITERAL, NO_STEP };

static inline bool is_digit(uint8_t byte)
{
    return (uint8_t)(byte - '0') < 10;
}

static inline const uint8_t *cross_digits(const uint8_t *at, const uint8_t *end)
{
    const uint64_t ones = 0x0101010101010101u;
    for (; end - at >= 8; at += 8) {
        uint64_t word;
        memcpy(&word, at, 8);
        word ^= ones * '0'; /* a digit is now 0 to 9, and stays below 16 when 6 is added */
        if ((word | (word + ones * 6)) & ones * 0xF0)
            break;
    }
    while (at < end && is_digit(*at))
        at++;
    return at;
}

static inline int begin_literal(Scanner *s, const char *rest)
{
    s->literal = rest;
    return LITERAL;
}

static inline int word_step(Scanner *s, int word, uint8_t byte)
{
    bool digit = is_digit(byte), exponent = (byte | 0x20) == 'e';
    switch (word) {
    case START:
        if (byte == '-')
            return MINUS;
        if (byte == 't' || byte == 'f')
            return begin_literal(s, byte == 't' ? "rue" : "alse");
        if (byte == 'n' || byte == 'N')
            return begin_literal(s, byte == 'n' ? "ull" : "aN");
        /* fall through */
    case MINUS:
        if (byte == 'I')
            return begin_literal(s, "nfinity");
        return byte == '0' ? ZERO : digit ? INT : NO_STEP;
    case INT:
        if (digit)
            return INT;
        /* fall through */
    case ZERO:
        return byte == '.' ? POINT : exponent ? E : NO_STEP;
    case POINT:
        return digit ? DECIMALS : NO_STEP;
    case DECIMALS:
        return digit ? DECIMALS : exponent ? E : NO_STEP;
    case E:
        return digit ? EXPONENT : byte == '+' || byte == '-' ? E_SIGN : NO_STEP;
    case E_SIGN:
    case EXPONENT:
        return digit ? EXPONENT : NO_STEP;
    default:
        return byte && byte == (uint8_t)*s->literal ? begin_literal(s, s->literal + 1) : NO_STEP;
    }
}

/* Read up to the first byte that is not part of the word, or to the end of the chunk. */
static inline bool read_word(Scanner *s)
{
    const uint8_t *start = s->at, *at = start, *end = s->end;
    int64_t number_room = s->program->maxima[NUMBER] - s->chars;
    int64_t room = json_room(s, offset_of(s, start));
    int64_t span = number_room < room ? number_room : room;
    const uint8_t *safe = span <= 0 ? start : span < end - start ? start + span : end;
    int word = s->word;
    while (at < end) {
        int next = word_step(s, word, *at);
        if (next == NO_STEP) {
            bool number = word == ZERO || word == INT || word == DECIMALS || word == EXPONENT;
            if (!number && !(word == LITERAL && !*s->literal))
                return report(s, MALFORMED, offset_of(s, at), 0, 0);
            if (number)
                peak(s, NUMBER, s->chars + (at - start));
            break;
        }
        if (at >= safe) {
            if (next != LITERAL && at - start >= number_room)
                return report(s, OVER, offset_of(s, at), NUMBER, s->depth);
            if (!fits_json(s, offset_of(s, at), 1))
                return false;
        }
        word = next;
        at++;
        if (word == INT || word == DECIMALS)
            at = cross_digits(at, safe);
    }
    s->word = word, s->chars += at - start, s->at = at;
    return true;
}

#if HAVE_SSE2
/* A bit for each of 32 bytes that isn't a digit. */
static inline uint64_t other_than_digits(const uint8_t *at)
{
    __m128i shift = _mm_set1_epi8((char)(0x80 - '0')), nine = _mm_set1_epi8((char)(0x80 + 9));
    __m128i a = _mm_add_epi8(_mm_loadu_si128((const __m128i *)at), shift);
    __m128i b = _mm_add_epi8(_mm_loadu_si128((const __m128i *)(at + 16)), shift);
    return bits(_mm_cmpgt_epi8(a, nine)) | bits(_mm_cmpgt_epi8(b, nine)) << 16;
}
#endif

/* Vectors and token ids: after a comma in an array, cross each number like -12.5 that has a comma
 * behind it and is within every cap. It stops before anything else, and reports nothing. */
static inline bool cross_numbers(Scanner *s, Frame *frame)
{
#if HAVE_SSE2
    const int64_t *maxima = s->program->maxima;
    const uint8_t *at = s->at;
    if (s->end - at < 40 || !s->program->vectors || s->node->watched || s->node->json_cap ||
        s->node->counts.count)
        return true;
    int64_t span = json_room(s, offset_of(s, at)), most = maxima[VALUES] - s->tally[VALUES];
    span = span < s->end - at ? span : s->end - at;
    most = most < frame->room - frame->count ? most : frame->room - frame->count;
    int64_t crossed = 0, spaces = 0, longest = 0;
    for (; crossed < most && span - (at - s->at) >= 40; crossed++) {
        const uint8_t *number = at + (*at == ' ');
        int sign = *number == '-';
        uint64_t others = other_than_digits(number) >> sign << sign | (uint64_t)3 << 32;
        int point = __builtin_ctzll(others), length = point;
        if (point == sign || (number[sign] == '0' && point > sign + 1))
            break;
        if (number[point] == '.' && (length = __builtin_ctzll(others & (others - 1))) == point + 1)
            break;
        if (number[length] != ',' || length > maxima[NUMBER])
            break;
        longest = length > longest ? length : longest;
        spaces += number - at, at = number + length + 1;
    }
    s->at = at, s->dropped += spaces, s->tally[VALUES] += crossed, frame->count += crossed;
    peak(s, NUMBER, longest);
#else
    (void)s, (void)frame;
#endif
    return true;
}

#endif
