/* Arrays of any type of float, for loops that compute in float or double, a stretch at a time. */
#ifndef ACTORCOMM_STORED_H
#define ACTORCOMM_STORED_H

#include "halves.h"
#include "vectors.h"

/* As FORMATS in launch.py. */
typedef enum { FLOAT16, BFLOAT16, FLOAT32, FLOAT64, FORMAT_COUNT } Format;

typedef struct {
    void *at;
    Format format;
} Stored;

INLINE size_t width_of(Format format) { return format == FLOAT64 ? 8 : format == FLOAT32 ? 4 : 2; }

/* `load` gives the elements from `at` on: where they are if they are of REAL, or else in `room`.
 * `store` puts back what `load` gave. A double becomes a half by way of a float. */
#define STRETCHES_OF(REAL, OWN, OTHER)                                                           \
    INLINE REAL *load_##REAL(REAL *room, Stored array, size_t at, size_t count) {                \
        const uint16_t *halves = array.at;                                                       \
        if (array.format == OWN) return (REAL *)array.at + at;                                   \
        if (array.format == FLOAT16)                                                             \
            EACH(i, count) room[i] = from_float16(halves[at + i]);                               \
        else if (array.format == BFLOAT16)                                                       \
            EACH(i, count) room[i] = from_bfloat16(halves[at + i]);                              \
        else                                                                                     \
            EACH(i, count) room[i] = (REAL)((const OTHER *)array.at)[at + i];                    \
        return room;                                                                             \
    }                                                                                            \
    INLINE void store_##REAL(const REAL *loaded, Stored array, size_t at, size_t count) {        \
        uint16_t *halves = array.at;                                                             \
        if (array.format == FLOAT16)                                                             \
            EACH(i, count) halves[at + i] = to_float16((float)loaded[i]);                        \
        else if (array.format == BFLOAT16)                                                       \
            EACH(i, count) halves[at + i] = to_bfloat16((float)loaded[i]);                       \
        else if (array.format != OWN)                                                            \
            EACH(i, count) ((OTHER *)array.at)[at + i] = (OTHER)loaded[i];                       \
    }

STRETCHES_OF(float, FLOAT32, double)
STRETCHES_OF(double, FLOAT64, float)

#endif
