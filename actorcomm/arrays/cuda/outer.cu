/* left.T @ right, in a fixed order. cuBLAS would choose its own. */

extern "C" __global__ void outer(REAL *out, const REAL *left, const REAL *right, Index rank,
                                 Index rows, Index columns, Index sign) {
    FOR_EACH(i, rows * columns) {
        Index row = i / columns, column = i % columns;
        REAL sum = 0;
        for (Index k = 0; k < rank; k++)
            put(sum, times(left[k * rows + row], right[k * columns + column]), k > 0);
        put(out[i], sum, sign);
    }
}
