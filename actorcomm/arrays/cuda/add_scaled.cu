extern "C" __global__ void add_scaled(Index length, REAL *total, const void *values, Index format,
                                      REAL factor, Index is_first) {
    FOR_EACH(i, length) put(total[i], times(load<REAL>(values, format, i), factor), !is_first);
}
