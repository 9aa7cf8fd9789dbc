/* The body of updates.c, which includes it once for each type of float.
 *
 * The compiler moves the choices out of the loops. It vectorises ROOT only with -fno-math-errno. */

VECTORISED void NAMED(sgd)(const void *gradient, Stored weights, const Sgd *rule, size_t size) {
    REAL room[STRETCH], *velocity = rule->velocity;
    REAL scale = rule->scale, lr = rule->lr, momentum = rule->momentum, decay = rule->decay;
    int has_decay = decay > 0, is_nesterov = rule->is_nesterov;
    for (size_t at = 0; at < size; at += STRETCH) {
        size_t count = least(STRETCH, size - at);
        const REAL *slopes = (const REAL *)gradient + at;
        REAL *w = NAMED(load)(room, weights, at, count);
        if (velocity)
            EACH(i, count) {
                REAL slope = slopes[i] * scale;
                if (has_decay) slope += decay * w[i];
                REAL faster = velocity[at + i] * momentum + slope;
                velocity[at + i] = faster;
                w[i] -= (is_nesterov ? slope + momentum * faster : faster) * lr;
            }
        else
            EACH(i, count) {
                REAL slope = slopes[i] * scale;
                if (has_decay) slope += decay * w[i];
                w[i] -= slope * lr;
            }
        NAMED(store)(w, weights, at, count);
    }
}

VECTORISED void NAMED(adam)(const void *gradient, Stored weights, const Adam *rule, size_t size) {
    REAL room[STRETCH], *means = rule->mean, *squares = rule->square, *average = rule->average;
    REAL beta1 = rule->beta1, rest1 = rule->rest1, beta2 = rule->beta2, rest2 = rule->rest2;
    REAL scale = rule->scale, correction = rule->correction, eps = rule->eps, rate = rule->rate;
    REAL decay = rule->decay, kept = rule->kept, share = rule->share;
    int has_decay = decay > 0;
    for (size_t at = 0; at < size; at += STRETCH) {
        size_t count = least(STRETCH, size - at);
        const REAL *slopes = (const REAL *)gradient + at;
        REAL *w = NAMED(load)(room, weights, at, count);
        EACH(i, count) {
            REAL slope = slopes[i] * scale;
            if (has_decay) slope += decay * w[i];
            REAL mean = means[at + i] * beta1 + rest1 * slope;
            REAL square = squares[at + i] * beta2 + slope * slope * rest2;
            means[at + i] = mean;
            squares[at + i] = square;
            w[i] = w[i] * kept - mean / (ROOT(square) / correction + eps) * rate;
        }
        NAMED(store)(w, weights, at, count);
        if (!average) continue;
        w = NAMED(load)(room, weights, at, count); /* as they were rounded */
        if (share < 1)
            EACH(i, count) average[at + i] += (w[i] - average[at + i]) * share;
        else
            EACH(i, count) average[at + i] = w[i];
    }
}

#undef REAL
#undef ROOT
#undef NAMED
