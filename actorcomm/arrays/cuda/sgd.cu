/* SGD.update of optim/sgd.py, rounding for rounding. Without momentum, `velocity` is null. */

extern "C" __global__ void sgd(Index length, const REAL *gradient, void *weights, Index format,
                               REAL scale, REAL *velocity, REAL lr, REAL momentum, REAL decay,
                               Index is_nesterov) {
    FOR_EACH(i, length) {
        REAL weight = load<REAL>(weights, format, i), change = times(gradient[i], scale);
        if (below(REAL(0), decay)) change = plus(change, times(decay, weight));
        if (velocity) {
            REAL faster = plus(times(velocity[i], momentum), change);
            velocity[i] = faster;
            change = is_nesterov ? plus(change, times(momentum, faster)) : faster;
        }
        store(weights, format, i, minus(weight, times(change, lr)));
    }
}
