extern "C" __global__ void narrow(unsigned short *halves, const REAL *values, Index size,
                                  Index is_brain) {
    FOR_EACH(i, size) {
        float value = cast<float>(values[i]);
        halves[i] = is_brain ? to_bfloat16(value) : to_float16(value);
    }
}
