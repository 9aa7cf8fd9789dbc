/* SGD.update of optim/rules.py, rounding for rounding. REAL is at least as wide as WEIGHT. */

extern "C" __global__ void sgd(WEIGHT *weights, const REAL *gradient, Index length, REAL scale,
                               REAL *velocity, REAL lr, REAL momentum, WEIGHT decay,
                               int has_momentum, int is_nesterov, int has_decay) {
    FOR_EACH(i, length) {
        WEIGHT weight = weights[i];
        REAL change = times(gradient[i], scale);
        if (has_decay) change = plus(change, cast<REAL>(times(decay, weight)));
        if (has_momentum) {
            REAL faster = plus(times(velocity[i], momentum), change);
            velocity[i] = faster;
            change = is_nesterov ? plus(change, times(momentum, faster)) : faster;
        }
        weights[i] = cast<WEIGHT>(minus(cast<REAL>(weight), times(change, lr)));
    }
}
