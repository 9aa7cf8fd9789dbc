extern "C" __global__ void dequantize(REAL *out, const unsigned char *codes, const REAL *scales,
                                      Index size, Index block, Index bits, Index sign) {
    FOR_EACH(i, size) {
        Index byte = i * bits / 8, shift = i * bits % 8;
        int pair = codes[byte] | (shift + bits > 8 ? codes[byte + 1] << 8 : 0);
        int code = (pair >> shift) & ((1 << bits) - 1);
        int level = bits == 1 ? 2 * code - 1 : code - ((1 << (bits - 1)) - 1);
        put(out[i], times((REAL)level, scales[i / block]), sign);
    }
}
