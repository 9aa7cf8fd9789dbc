/* The codes of native/codecs_of_real.h, for scales that are known. A thread packs eight of them. */

INLINE unsigned noise(unsigned seed, unsigned index) {
    unsigned x = index * 0x9E3779B1u + seed;
    x = (x ^ (x >> 16)) * 0x7FEB352Du;
    x = (x ^ (x >> 15)) * 0x846CA68Bu;
    return x ^ (x >> 16);
}

/* In double, which CuPy's -ftz leaves alone. */
INLINE int nearest(REAL value) { return (int)rint(cast<double>(value)); }
INLINE int truncated(REAL value) { return (int)cast<double>(value); }

INLINE int code_of(REAL value, REAL scale, int bits, Index seed, Index index) {
    int highest = (1 << (bits - 1)) - 1, most = bits == 1 ? 1 : 2 * highest;
    if (is_nan(minus(scale, scale))) return most;
    REAL inverse = below((REAL)0, scale) ? over((REAL)1, scale) : (REAL)0;
    if (seed < 0)
        return bits == 1 ? below((REAL)0, value) : nearest(times(value, inverse)) + highest;
    REAL factor = bits == 1 ? times(inverse, (REAL)0.5) : inverse;
    REAL zero = bits == 1 ? (REAL)0.5 : (REAL)highest;
    REAL dither = times((REAL)(noise((unsigned)seed, (unsigned)index) >> 16), (REAL)1 / 65536);
    int code = truncated(plus(plus(times(value, factor), zero), dither));
    return code < most ? code : most;
}

extern "C" __global__ void quantize(unsigned char *codes, const REAL *scales, const REAL *values,
                                    Index size, Index block, Index bits, Index seed) {
    FOR_EACH(group, (size + 7) / 8) {
        Index first = 8 * group, count = size - first < 8 ? size - first : 8;
        REAL scale = scales[first / block];
        unsigned long long word = 0;
        for (Index i = 0; i < count; i++) {
            unsigned long long code = code_of(values[first + i], scale, (int)bits, seed, first + i);
            word |= code << (i * bits);
        }
        for (Index i = 0; i < (count * bits + 7) / 8; i++)
            codes[group * bits + i] = (unsigned char)(word >> (8 * i));
    }
}
