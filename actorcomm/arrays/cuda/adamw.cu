/* AdamW.update of optim/rules.py, rounding for rounding. REAL is at least as wide as WEIGHT. */

extern "C" __global__ void adamw(WEIGHT *weights, const REAL *gradient, Index length, REAL scale,
                                 REAL *means, REAL *squares, REAL beta1, REAL rest1, REAL beta2,
                                 REAL rest2, REAL correction, REAL eps, REAL rate, WEIGHT kept) {
    FOR_EACH(i, length) {
        REAL slope = times(gradient[i], scale);
        REAL mean = plus(times(means[i], beta1), times(rest1, slope));
        REAL square = plus(times(squares[i], beta2), times(times(slope, slope), rest2));
        REAL change = times(over(mean, plus(over(root(square), correction), eps)), rate);
        means[i] = mean;
        squares[i] = square;
        weights[i] = cast<WEIGHT>(minus(cast<REAL>(times(weights[i], kept)), change));
    }
}
