/* Threads may race for `spilled`, since all write the same. */

extern "C" __global__ void add_fixed(Index length, unsigned long long *total, const void *values,
                                     Index format, double factor, Index is_first, double limit,
                                     Index *spilled) {
    FOR_EACH(i, length) {
        double product = rint(times(load<double>(values, format, i), factor));
        bool fits = fabs(product) <= limit && fabs(product) < 9223372036854775808.0;
        if (!fits) *spilled = 1;
        total[i] = (is_first ? 0 : total[i]) + (fits ? (Index)product : 0);
    }
}
