/* The twin of declares_little in scan/headers.py, which every request passes through. */
#ifndef LIMITS_HEADERS_H
#define LIMITS_HEADERS_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define MAX_LENGTH_DIGITS 18

static inline bool equals_lowered(const char *text, size_t length, const char *lower)
{
    if (length != strlen(lower))
        return false;
    for (size_t i = 0; i < length; i++)
        if ((text[i] >= 'A' && text[i] <= 'Z' ? text[i] - 'A' + 'a' : text[i]) != lower[i])
            return false;
    return true;
}

static inline bool is_length_up_to(const char *value, size_t length, int64_t most)
{
    int64_t number = 0;
    if (!length || length > MAX_LENGTH_DIGITS)
        return false;
    for (size_t i = 0; i < length; i++) {
        if (value[i] < '0' || value[i] > '9')
            return false;
        number = 10 * number + (value[i] - '0');
    }
    return number <= most;
}

static inline bool has_only_utf8_parameter(const char *value, size_t length)
{
    const char *rest = memchr(value, ';', length);
    length = rest ? (size_t)(value + length - rest) : 0;
    return !rest || equals_lowered(rest, length, "; charset=utf-8") ||
           equals_lowered(rest, length, ";charset=utf-8");
}

static inline bool may_be_a_form(const char *value, size_t length)
{
    for (size_t end = strlen("form-"); end <= length; end++)
        if (value[end - 1] == '-' && equals_lowered(value + end - strlen("form-"), strlen("form-"), "form-"))
            return true;
    return false;
}

/* Whether this one header allows a glance at a body of up to `most` bytes. */
static inline bool allows_glance(const char *name, size_t name_length, const char *value,
                                 size_t length, int64_t most)
{
    if (equals_lowered(name, name_length, "content-length"))
        return is_length_up_to(value, length, most);
    if (equals_lowered(name, name_length, "content-type"))
        return has_only_utf8_parameter(value, length) && !may_be_a_form(value, length);
    return !equals_lowered(name, name_length, "content-encoding");
}

#endif
