/* The loops of the codecs. actorcomm/arrays/_native.pyi documents them.
 *
 * Those that decode give the bits that their twins in cuda/ do. */
#ifndef ACTORCOMM_CODECS_H
#define ACTORCOMM_CODECS_H

#include <stddef.h>
#include <stdint.h>

/* Every `void *` is to floats of one width. A `sign` of 0 writes `out`; 1 and -1 add to it. */
typedef struct {
    double (*owe)(void *out, const void *values, double scale, const void *residual, size_t size);
    double (*energy)(const void *values, size_t size);
    size_t (*between)(int64_t *places, size_t room, const void *values, size_t size, uint64_t low,
                      uint64_t high);
    void (*add_at)(void *total, const uint32_t *places, const void *values, size_t count);
    void (*quantize)(uint8_t *codes, void *scales, const void *values, size_t size, size_t block,
                     int bits, int64_t seed);
    void (*dequantize)(void *out, const uint8_t *codes, const void *scales, size_t size,
                       size_t block, int bits, int sign);
    void (*narrow)(uint16_t *halves, const void *values, size_t size, int is_brain);
    void (*widen)(void *out, const uint16_t *halves, size_t size, int is_brain, int sign);
    void (*project)(void *out, const void *basis, const void *matrix, size_t rank, size_t rows,
                    size_t columns, int on_rows);
    double (*outer)(void *out, const void *left, const void *right, size_t rank, size_t rows,
                    size_t columns, int sign);
    void (*sum_runs)(void *out, const void *rows, const int64_t *order, const int64_t *starts,
                     size_t runs, size_t width);
} Codecs;

extern const Codecs codecs_float, codecs_double;

void orthonormalise(double *vectors, size_t count, size_t length);

#endif
