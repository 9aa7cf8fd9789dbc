/* The body of codecs.c, which includes it once for each type of float.
 *
 * BITS is the signed integer of REAL's width. Without their sign, a float's bits sort as its
 * magnitude does, and a NaN's come last. Adding WHOLE rounds to a whole number, in the last bits. */

INLINE BITS NAMED(raw)(REAL value) {
    BITS bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE REAL NAMED(from_raw)(BITS bits) {
    REAL value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE REAL NAMED(top)(const REAL *values, size_t size) {
    BITS top = 0;
    for (size_t i = 0; i < size; i++) {
        BITS magnitude = NAMED(raw)(values[i]) & MAGNITUDE;
        top = magnitude > top ? magnitude : top;
    }
    return NAMED(from_raw)(top);
}

/* The processor's own prefetching stops at the end of each page. */
INLINE void NAMED(look_ahead)(const REAL *stretch) {
    for (size_t line = 0; line < STRETCH; line += 64 / sizeof(REAL))
        __builtin_prefetch(stretch + 4 * STRETCH + line);
}

VECTORISED static double NAMED(energy)(const void *values, size_t size) {
    double lanes[LANES] = {0};
    for (size_t at = 0; at < size; at += STRETCH) {
        const REAL *x = (const REAL *)values + at;
        NAMED(look_ahead)(x);
        ADD_UP(lanes, least(STRETCH, size - at), (double)x[i] * x[i]);
    }
    return total_of(lanes);
}

VECTORISED static double NAMED(owe)(void *out, const void *values, double scale,
                                    const void *residual, size_t size) {
    double lanes[LANES] = {0};
    REAL factor = (REAL)scale;
    for (size_t at = 0; at < size; at += STRETCH) {
        size_t count = least(STRETCH, size - at);
        REAL *owed = (REAL *)out + at;
        const REAL *x = (const REAL *)values + at;
        NAMED(look_ahead)(x);
        NAMED(look_ahead)(owed);
        if (residual) {
            NAMED(look_ahead)((const REAL *)residual + at);
            PUT(owed, count, 0, x[i] * factor + ((const REAL *)residual)[at + i]);
        } else
            PUT(owed, count, 0, x[i] * factor);
        ADD_UP(lanes, count, (double)owed[i] * owed[i]);
    }
    return total_of(lanes);
}

VECTORISED static size_t NAMED(between)(int64_t *places, size_t room, const void *values,
                                        size_t size, uint64_t low, uint64_t high) {
    size_t found = 0;
    for (size_t at = 0; at < size && found < room; at += STRETCH) {
        size_t count = least(STRETCH, size - at);
        const REAL *x = (const REAL *)values + at;
        uint8_t hits[STRETCH + 64];
        for (size_t i = 0; i < count; i++) {
            BITS magnitude = NAMED(raw)(x[i]) & MAGNITUDE;
            hits[i] = (magnitude >= (BITS)low) & (magnitude <= (BITS)high);
        }
        memset(hits + count, 0, 64);
        for (size_t first = 0; first < count; first += 64) {
            uint64_t mask = 0, eight;
            for (int word = 0; word < 8; word++) { /* The product gathers a bit from each byte. */
                memcpy(&eight, hits + first + 8 * word, 8);
                mask |= (eight * 0x0102040810204080 >> 56) << 8 * word;
            }
            for (; mask && found < room; mask &= mask - 1)
                places[found++] = (int64_t)(at + first) + __builtin_ctzll(mask);
        }
    }
    return found;
}

static void NAMED(add_at)(void *total, const uint32_t *places, const void *values, size_t count) {
    for (size_t i = 0; i < count; i++) ((REAL *)total)[places[i]] += ((const REAL *)values)[i];
}

INLINE REAL NAMED(scale_of)(const REAL *x, size_t size, int bits, int is_stochastic) {
    if (bits == 1 && !is_stochastic) {
        double lanes[LANES] = {0};
        ADD_UP(lanes, size, fabs((double)x[i]));
        return (REAL)(total_of(lanes) / (double)size);
    }
    REAL top = NAMED(top)(x, size), scale = bits == 1 ? top : top / (REAL)((1 << (bits - 1)) - 1);
    return top > 0 && scale < SMALLEST ? SMALLEST : scale; /* Its inverse must be finite. */
}

/* A code is its level plus the highest level. With one bit, it says whether the value is positive. */
INLINE void NAMED(codes_of)(uint8_t *restrict codes, const REAL *restrict x, size_t count,
                            REAL scale, int bits, int64_t seed, uint32_t first) {
    int highest = (1 << (bits - 1)) - 1;
    REAL inverse = scale > 0 ? 1 / scale : 0;
    if (!isfinite(scale))
        memset(codes, bits == 1 ? 1 : 2 * highest, count);
    else if (seed >= 0) {
        REAL factor = bits == 1 ? inverse / 2 : inverse, zero = bits == 1 ? 0.5 : highest;
        int most = bits == 1 ? 1 : 2 * highest;
        for (size_t i = 0; i < count; i++) {
            REAL dither = (REAL)(int32_t)(noise((uint32_t)seed, first + (uint32_t)i) >> 16);
            int code = (int)(x[i] * factor + zero + dither * (REAL)0x1p-16);
            codes[i] = (uint8_t)(code < most ? code : most);
        }
    } else if (bits == 1)
        for (size_t i = 0; i < count; i++) codes[i] = NAMED(raw)(x[i]) > 0;
    else
        for (size_t i = 0; i < count; i++)
            codes[i] = (uint8_t)(NAMED(raw)(x[i] * inverse + WHOLE) + highest);
}

VECTORISED static void NAMED(quantize)(uint8_t *codes, void *scales, const void *values,
                                       size_t size, size_t block, int bits, int64_t seed) {
    const REAL *x = values;
    REAL *next_scale = scales;
    for (size_t start = 0; start < size; start += block) {
        size_t end = least(start + block, size);
        REAL scale = *next_scale++ = NAMED(scale_of)(x + start, end - start, bits, seed >= 0);
        for (size_t at = start; at < end; at += STRETCH) {
            size_t count = least(STRETCH, end - at);
            uint8_t loose[STRETCH + 8], packed[STRETCH + 8];
            NAMED(look_ahead)(x + at);
            uint8_t *target = bits == 8 ? codes + at : loose;
            NAMED(codes_of)(target, x + at, count, scale, bits, seed, (uint32_t)at);
            if (bits == 8) continue;
            memset(loose + count, 0, 8);
            pack(packed, loose, count, bits);
            memcpy(codes + at / 8 * bits, packed, (count * bits + 7) / 8);
        }
    }
}

VECTORISED static void NAMED(dequantize)(void *out, const uint8_t *codes, const void *scales,
                                         size_t size, size_t block, int bits, int sign) {
    const REAL *next_scale = scales;
    int zero = bits == 1 ? 1 : (1 << (bits - 1)) - 1, shift = bits == 1;
    for (size_t start = 0; start < size; start += block) {
        size_t end = least(start + block, size);
        REAL scale = *next_scale++;
        for (size_t at = start; at < end; at += STRETCH) {
            size_t count = least(STRETCH, end - at), nbytes = (count * bits + 7) / 8;
            uint8_t loose[STRETCH + 8], packed[STRETCH + 16];
            const uint8_t *restrict source = bits == 8 ? codes + at : loose;
            if (bits < 8) {
                memcpy(packed, codes + at / 8 * bits, nbytes);
                memset(packed + nbytes, 0, 16);
                unpack(loose, packed, count, bits);
            }
            REAL *restrict target = (REAL *)out + at;
            PUT(target, count, sign, (REAL)((source[i] << shift) - zero) * scale);
        }
    }
}

VECTORISED static void NAMED(narrow)(uint16_t *halves, const void *values, size_t size,
                                     int is_brain) {
    const REAL *x = values;
    if (is_brain)
        PUT(halves, size, 0, to_bfloat16((float)x[i]));
    else
        PUT(halves, size, 0, to_float16((float)x[i]));
}

VECTORISED static void NAMED(widen)(void *out, const uint16_t *halves, size_t size, int is_brain,
                                    int sign) {
    if (is_brain)
        PUT((REAL *)out, size, sign, from_bfloat16(halves[i]));
    else
        PUT((REAL *)out, size, sign, from_float16(halves[i]));
}

/* One pass over the matrix. A BLAS would first copy it, which at a low rank is most of the work. */
VECTORISED static void NAMED(project)(void *out, const void *basis, const void *matrix, size_t rank,
                                      size_t rows, size_t columns, int on_rows) {
    if (!on_rows) memset(out, 0, rank * columns * sizeof(REAL));
    for (size_t row = 0; row < rows; row++)
        for (size_t k = 0; k < rank; k++) {
            const REAL *x = (const REAL *)matrix + row * columns, *vectors = basis;
            if (on_rows) {
                REAL lanes[LANES] = {0}, total = 0;
                ADD_UP(lanes, columns, x[i] * vectors[k * columns + i]);
                for (int lane = 0; lane < LANES; lane++) total += lanes[lane];
                ((REAL *)out)[k * rows + row] = total;
            } else {
                REAL factor = vectors[k * rows + row];
                PUT((REAL *)out + k * columns, columns, 1, factor * x[i]);
            }
        }
}

VECTORISED static double NAMED(outer)(void *out, const void *left, const void *right, size_t rank,
                                      size_t rows, size_t columns, int sign) {
    const REAL *p = left;
    double lanes[LANES] = {0};
    for (size_t row = 0; row < rows; row++)
        for (size_t at = 0; at < columns; at += STRETCH) {
            size_t count = least(STRETCH, columns - at);
            REAL sums[STRETCH];
            for (size_t k = 0; k < rank; k++) {
                const REAL *q = (const REAL *)right + k * columns + at, factor = p[k * rows + row];
                PUT(sums, count, k > 0, factor * q[i]);
            }
            REAL *target = (REAL *)out + row * columns + at;
            NAMED(look_ahead)(target);
            PUT(target, count, sign, sums[i]);
            ADD_UP(lanes, count, (double)target[i] * target[i]);
        }
    return total_of(lanes);
}

VECTORISED static void NAMED(sum_runs)(void *out, const void *rows, const int64_t *order,
                                       const int64_t *starts, size_t runs, size_t width) {
    for (size_t run = 0; run < runs; run++)
        for (int64_t at = starts[run]; at < starts[run + 1]; at++) {
            const REAL *row = (const REAL *)rows + (size_t)order[at] * width;
            PUT((REAL *)out + run * width, width, at > starts[run], row[i]);
        }
}

const Codecs NAMED(codecs) = {
    NAMED(owe),    NAMED(energy), NAMED(between), NAMED(add_at), NAMED(quantize), NAMED(dequantize),
    NAMED(narrow), NAMED(widen),  NAMED(project), NAMED(outer),  NAMED(sum_runs),
};

#undef REAL
#undef BITS
#undef MAGNITUDE
#undef SMALLEST
#undef WHOLE
#undef NAMED
