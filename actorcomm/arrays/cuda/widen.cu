extern "C" __global__ void widen(REAL *out, const unsigned short *halves, Index size,
                                 Index is_brain, Index sign) {
    FOR_EACH(i, size) {
        float value = is_brain ? from_bfloat16(halves[i]) : from_float16(halves[i]);
        put(out[i], cast<REAL>(value), sign);
    }
}
