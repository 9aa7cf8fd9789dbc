/* The loops of sums.py, and the sum of squares of kernels.py. */
#ifndef ACTORCOMM_SUMS_H
#define ACTORCOMM_SUMS_H

#include "stored.h"

void add_scaled_float(void *total, Stored values, double factor, int is_first, size_t size);
void add_scaled_double(void *total, Stored values, double factor, int is_first, size_t size);

/* Returns whether a product has spilled. */
int add_fixed(uint64_t *total, Stored values, double factor, int is_first, double limit,
              size_t size);
void from_fixed(const uint64_t *total, Stored out, double factor, size_t size);

/* Element i goes to lane i % width, and each lane adds its elements in their order. */
void add_squares_float(double *lanes, size_t width, const void *values, size_t size);
void add_squares_double(double *lanes, size_t width, const void *values, size_t size);

/* Adds the other rows to the first, and then that one up, both in order. */
double total_of_rows(double *lanes, size_t rows, size_t columns);

#endif
