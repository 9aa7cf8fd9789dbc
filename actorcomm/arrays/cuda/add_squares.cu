/* Element i goes to lane i % width, and each lane adds its elements in their order. */

extern "C" __global__ void add_squares(double *lanes, Index width, const REAL *values,
                                       Index length) {
    FOR_EACH(lane, width) {
        double total = lanes[lane];
        for (Index i = lane; i < length; i += width) {
            double value = cast<double>(values[i]);
            total = plus(total, times(value, value));
        }
        lanes[lane] = total;
    }
}
