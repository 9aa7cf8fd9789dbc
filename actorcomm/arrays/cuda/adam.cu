/* The `update` of the rules in optim/adam.py, rounding for rounding. `average` may be null. */

extern "C" __global__ void adam(Index length, const REAL *gradient, void *weights, Index format,
                                REAL scale, REAL *means, REAL *squares, REAL beta1, REAL rest1,
                                REAL beta2, REAL rest2, REAL correction, REAL eps, REAL rate,
                                REAL decay, REAL kept, REAL *average, REAL share) {
    FOR_EACH(i, length) {
        REAL weight = load<REAL>(weights, format, i), slope = times(gradient[i], scale);
        if (below(REAL(0), decay)) slope = plus(slope, times(decay, weight));
        REAL mean = plus(times(means[i], beta1), times(rest1, slope));
        REAL square = plus(times(squares[i], beta2), times(times(slope, slope), rest2));
        REAL change = times(over(mean, plus(over(root(square), correction), eps)), rate);
        means[i] = mean;
        squares[i] = square;
        store(weights, format, i, minus(times(weight, kept), change));
        if (!average) continue;
        weight = load<REAL>(weights, format, i); /* as it was rounded */
        REAL moved = plus(average[i], times(minus(weight, average[i]), share));
        average[i] = below(share, REAL(1)) ? moved : weight;
    }
}
