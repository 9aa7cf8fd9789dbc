#include "codecs.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "halves.h"
#include "vectors.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "codes are packed as little-endian words"
#endif

#define LANES 16        /* of a sum, whose order the compiler may not change by itself */
#define DEPENDENT 1e-13 /* Of a vector that earlier ones leave so little, only rounding is left. */

/* As arrays/noise.py has it. */
INLINE uint32_t noise(uint32_t seed, uint32_t index) {
    uint32_t x = index * 0x9E3779B1u + seed;
    x = (x ^ (x >> 16)) * 0x7FEB352Du;
    x = (x ^ (x >> 15)) * 0x846CA68Bu;
    return x ^ (x >> 16);
}

/* Eight codes take `bits` bytes, the first in the lowest bits. Both have a word of room to spare. */
INLINE void pack(uint8_t *packed, const uint8_t *codes, size_t count, int bits) {
    for (size_t at = 0; at < count; at += 8, packed += bits) {
        uint64_t x;
        memcpy(&x, codes + at, 8);
        x = (x & 0x00FF00FF00FF00FF) | (x >> 8 & 0x00FF00FF00FF00FF) << bits;
        x = (x & 0x0000FFFF0000FFFF) | (x >> 16 & 0x0000FFFF0000FFFF) << 2 * bits;
        x = (x & 0xFFFFFFFF) | (x >> 32) << 4 * bits;
        memcpy(packed, &x, 8);
    }
}

INLINE void unpack(uint8_t *codes, const uint8_t *packed, size_t count, int bits) {
    uint64_t fours = (1ull << 4 * bits) - 1;
    uint64_t twos = ((1ull << 2 * bits) - 1) * 0x0000000100000001;
    uint64_t ones = ((1ull << bits) - 1) * 0x0001000100010001;
    for (size_t at = 0; at < count; at += 8, packed += bits) {
        uint64_t x;
        memcpy(&x, packed, 8);
        x = (x & fours) | (x >> 4 * bits & fours) << 32;
        x = (x & twos) | (x >> 2 * bits & twos) << 16;
        x = (x & ones) | (x >> bits & ones) << 8;
        memcpy(codes + at, &x, 8);
    }
}

INLINE double total_of(const double *lanes) {
    double total = 0;
    for (int lane = 0; lane < LANES; lane++) total += lanes[lane];
    return total;
}

/* Adds `term`, an expression of `i`, to the lanes for each `i` below `count`. */
#define ADD_UP(lanes, count, term)                                                               \
    do {                                                                                         \
        size_t first = 0;                                                                        \
        for (; first + LANES <= (count); first += LANES)                                         \
            LOOP for (size_t lane = 0, i = first; lane < LANES; lane++, i++) lanes[lane] += term; \
        for (size_t i = first; i < (count); i++) lanes[i - first] += term;                       \
    } while (0)

/* Writes, adds or subtracts `value`, an expression of `i`. */
#define PUT(out, count, sign, value)                                                             \
    do {                                                                                         \
        if (!(sign))                                                                             \
            for (size_t i = 0; i < (count); i++) (out)[i] = value;                               \
        else if ((sign) > 0)                                                                     \
            for (size_t i = 0; i < (count); i++) (out)[i] += value;                              \
        else                                                                                     \
            for (size_t i = 0; i < (count); i++) (out)[i] -= value;                              \
    } while (0)

#define REAL float
#define BITS int32_t
#define MAGNITUDE INT32_MAX
#define SMALLEST FLT_MIN
#define WHOLE 0x1.8p23f
#define NAMED(name) name##_float
#include "codecs_of_real.h"

#define REAL double
#define BITS int64_t
#define MAGNITUDE INT64_MAX
#define SMALLEST DBL_MIN
#define WHOLE 0x1.8p52
#define NAMED(name) name##_double
#include "codecs_of_real.h"

INLINE double dot(const double *a, const double *b, size_t length) {
    double lanes[LANES] = {0};
    ADD_UP(lanes, length, a[i] * b[i]);
    return total_of(lanes);
}

/* Gram-Schmidt, twice over. The order of every sum is fixed, so all machines get the same bits. */
VECTORISED void orthonormalise(double *vectors, size_t count, size_t length) {
    for (double *own = vectors; own < vectors + count * length; own += length) {
        double top = top_double(own, length);
        if (top == 0) continue;
        for (size_t i = 0; i < length; i++) own[i] /= top; /* or the squares could overflow */
        double before = sqrt(dot(own, own, length));
        for (int pass = 0; pass < 2; pass++)
            for (const double *other = vectors; other < own; other += length) {
                double along = dot(own, other, length);
                for (size_t i = 0; i < length; i++) own[i] -= along * other[i];
            }
        double norm = sqrt(dot(own, own, length));
        double factor = norm <= DEPENDENT * before ? 0 : 1 / norm;
        for (size_t i = 0; i < length; i++) own[i] *= factor;
    }
}
