/* The rules of actorcomm/optim in one pass each, which rounds where their `update` does. */
#ifndef ACTORCOMM_UPDATES_H
#define ACTORCOMM_UPDATES_H

#include "stored.h"

/* The moments have the gradient's type, in which all arithmetic is done. */

typedef struct {
    double scale;
    void *velocity; /* or NULL, for no momentum */
    double lr, momentum, decay;
    int is_nesterov;
} Sgd;

typedef struct {
    double scale;
    void *mean, *square;
    double beta1, rest1, beta2, rest2, correction, eps, rate;
    double decay, kept; /* the weights' part in the gradient, and in the new weights */
    void *average;      /* or NULL */
    double share;       /* the new weights' part in the average */
} Adam;

void sgd_float(const void *gradient, Stored weights, const Sgd *rule, size_t size);
void sgd_double(const void *gradient, Stored weights, const Sgd *rule, size_t size);
void adam_float(const void *gradient, Stored weights, const Adam *rule, size_t size);
void adam_double(const void *gradient, Stored weights, const Adam *rule, size_t size);

#endif
