#include "updates.h"

#include <math.h>

#define REAL float
#define ROOT sqrtf
#define NAMED(name) name##_float
#include "updates_of_real.h"

#define REAL double
#define ROOT sqrt
#define NAMED(name) name##_double
#include "updates_of_real.h"
