/* In place. A complex array is taken as its parts, of type REAL. */

extern "C" __global__ void divide(void *array, Index length, REAL count) {
    REAL *parts = (REAL *)array;
    FOR_EACH(i, length) parts[i] = over(parts[i], count);
}
