/* The indices are distinct, so no two threads meet. */

extern "C" __global__ void add_at(REAL *total, Index size, const INDEX *indices, const REAL *values,
                                  Index count) {
    FOR_EACH(i, count) {
        unsigned long long at = indices[i];
        if (at < (unsigned long long)size) total[at] = plus(total[at], values[i]);
    }
}
