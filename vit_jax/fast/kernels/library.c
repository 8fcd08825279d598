// The compiled kernels, as one library. ../building.py builds it, and ../native.py calls it.
//
// All arrays are float32, and images have their channels last. A kernel runs on one thread, because
// each core has an XLA device of its own.

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"
#include "vectors.h"
#include "products.h"
#include "int8.h"

#include "activations.h"
#include "attention.h"
#include "dense.h"
#include "convolution.h"
#include "norms.h"
#include "pooling.h"
#include "winograd.h"
