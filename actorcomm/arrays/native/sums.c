#include "sums.h"

#include <math.h>

#define WHOLE 0x1.8p52 /* Adding it rounds to a whole number, which is then in the last bits. */
#define LARGEST_FIXED 0x1.fffffffffffffp62

INLINE uint64_t bits_of_double(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE double double_of_bits(uint64_t bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

#define ADD_SCALED(REAL)                                                                         \
    VECTORISED void add_scaled_##REAL(void *total, Stored values, double factor, int is_first,   \
                                      size_t size) {                                             \
        REAL room[STRETCH], scale = (REAL)factor;                                                \
        for (size_t at = 0; at < size; at += STRETCH) {                                          \
            size_t count = least(STRETCH, size - at);                                            \
            REAL *sums = (REAL *)total + at, *x = load_##REAL(room, values, at, count);          \
            if (is_first)                                                                        \
                EACH(i, count) sums[i] = x[i] * scale;                                           \
            else                                                                                 \
                EACH(i, count) sums[i] += x[i] * scale;                                          \
        }                                                                                        \
    }

ADD_SCALED(float)
ADD_SCALED(double)

/* Few processors convert between vectors of double and int64, so this and `from_fixed` take the
 * upper and the lower 32 bits apart. Only the lower part is rounded: all else is exact. */
INLINE uint64_t to_fixed(double product, double limit, uint64_t *spilled) {
    double upper = product * 0x1p-32 + WHOLE, coarse = (upper - WHOLE) * 0x1p32;
    double lower = (product - coarse) + WHOLE;
    uint64_t fits = fabs(coarse + (lower - WHOLE)) <= limit ? UINT64_MAX : 0;
    *spilled |= ~fits;
    return ((bits_of_double(upper) << 32) + bits_of_double(lower) - bits_of_double(WHOLE)) & fits;
}

VECTORISED int add_fixed(uint64_t *total, Stored values, double factor, int is_first, double limit,
                         size_t size) {
    double room[STRETCH];
    uint64_t spilled = 0;
    if (limit > LARGEST_FIXED) limit = LARGEST_FIXED;
    for (size_t at = 0; at < size; at += STRETCH) {
        size_t count = least(STRETCH, size - at);
        const double *x = load_double(room, values, at, count);
        if (is_first)
            EACH(i, count) total[at + i] = to_fixed(x[i] * factor, limit, &spilled);
        else
            EACH(i, count) total[at + i] += to_fixed(x[i] * factor, limit, &spilled);
    }
    return spilled != 0;
}

INLINE double double_of_fixed(uint64_t fixed) {
    double upper = double_of_bits(bits_of_double(0x1p84) | ((fixed >> 32) ^ 0x80000000));
    double lower = double_of_bits(bits_of_double(0x1p52) | (fixed & 0xFFFFFFFF));
    return (upper - (0x1p84 + 0x1p63 + 0x1p52)) + lower;
}

VECTORISED void from_fixed(const uint64_t *total, Stored out, double factor, size_t size) {
    if (out.format == FLOAT64)
        EACH(i, size) ((double *)out.at)[i] = double_of_fixed(total[i]) * factor;
    else
        EACH(i, size) ((float *)out.at)[i] = (float)(double_of_fixed(total[i]) * factor);
}

INLINE double square(double value) { return value * value; }

/* The lanes outgrow the cache's first level, so each takes four elements while it is loaded. */
#define ADD_SQUARES(REAL)                                                                        \
    VECTORISED void add_squares_##REAL(double *lanes, size_t width, const void *values,          \
                                       size_t size) {                                            \
        const REAL *x = values;                                                                  \
        for (; size >= 4 * width; size -= 4 * width, x += 4 * width)                             \
            EACH(i, width) lanes[i] = lanes[i] + square(x[i]) + square(x[width + i]) +           \
                                      square(x[2 * width + i]) + square(x[3 * width + i]);       \
        for (size_t count; (count = least(width, size)); size -= count, x += count)              \
            EACH(i, count) lanes[i] += square(x[i]);                                             \
    }

ADD_SQUARES(float)
ADD_SQUARES(double)

VECTORISED double total_of_rows(double *lanes, size_t rows, size_t columns) {
    for (size_t row = 1; row < rows; row++) EACH(i, columns) lanes[i] += lanes[row * columns + i];
    double total = 0;
    for (size_t i = 0; i < columns; i++) total += lanes[i];
    return total;
}
