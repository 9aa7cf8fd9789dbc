/* A thread adds up one column of one run, in order. Atomic additions would have none. */

extern "C" __global__ void sum_runs(REAL *out, const REAL *rows, const Index *order,
                                    const Index *starts, Index runs, Index width) {
    FOR_EACH(i, runs * width) {
        Index run = i / width, column = i % width;
        REAL sum = 0;
        for (Index at = starts[run]; at < starts[run + 1]; at++)
            put(sum, rows[order[at] * width + column], at > starts[run]);
        out[i] = sum;
    }
}
