extern "C" __global__ void from_fixed(Index length, const Index *total, void *out, Index format,
                                      double factor) {
    FOR_EACH(i, length) store(out, format, i, times((double)total[i], factor));
}
