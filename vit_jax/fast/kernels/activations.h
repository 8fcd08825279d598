// The exact GELU and 2x2 max pooling, with their gradients.

typedef struct {
  Vector distribution, density;
} Normal;

// Returns the standard normal distribution at x, to 1e-7 (Abramowitz and Stegun, 26.2.17).
INLINE Normal normal_at(Vector x) {
  Vector density = exponential(-0.5f * x * x - 0.918938533f);
  Vector t = 1 / (1 + 0.2316419f * (Vector)((Integers)x & INT32_MAX));
  Vector higher = 1.781477937f + t * (-1.821255978f + t * 1.330274429f);
  Vector tail = density * t * (0.319381530f + t * (-0.356563782f + t * higher));
  return (Normal){where(x < 0, tail, 1 - tail), density};
}

KERNEL(gelu) {
  float *x = in[0].data, *y = out[0].data;
  EACH_VECTOR(in[0].size) store(y + c, load(x + c, n) * normal_at(load(x + c, n)).distribution, n);
}

// x, dy -> dx
KERNEL(gelu_gradient) {
  float *x = in[0].data, *dy = in[1].data, *dx = out[0].data;
  EACH_VECTOR(in[0].size) {
    Normal normal = normal_at(load(x + c, n));
    store(dx + c, load(dy + c, n) * (normal.distribution + load(x + c, n) * normal.density), n);
  }
}

// x [images, height, width, channels], with even sides -> the maxima, and the corner of each
KERNEL(max_pool) {
  long width = out[0].shape[2], channels = out[0].shape[3];
  for (long pixel = 0; pixel < out[0].size / channels; pixel++) {
    float *x = in[0].data + (4 * pixel - pixel % width * 2) * channels;
    EACH_VECTOR(channels) {
      Vector highest = load(x + c, n), winner = all(0);
      UNROLLED for (int corner = 1; corner < 4; corner++) {
        Vector value = load(x + (corner / 2 * 2 * width + corner % 2) * channels + c, n);
        Integers wins = (value > highest) | (value != value);
        highest = where(wins, value, highest), winner = where(wins, all(corner), winner);
      }
      store(out[0].data + pixel * channels + c, highest, n);
      store(out[1].data + pixel * channels + c, winner, n);
    }
  }
}

// the corners, dy -> dx
KERNEL(max_pool_gradient) {
  long width = in[0].shape[2], channels = in[0].shape[3];
  for (long pixel = 0; pixel < in[0].size / channels; pixel++) {
    float *dx = out[0].data + (4 * pixel - pixel % width * 2) * channels;
    EACH_VECTOR(channels) {
      Vector winner = load(in[0].data + pixel * channels + c, n);
      Vector dy = load(in[1].data + pixel * channels + c, n);
      UNROLLED for (int corner = 0; corner < 4; corner++) {
        float *to = dx + (corner / 2 * 2 * width + corner % 2) * channels + c;
        store(to, where(winner == all(corner), dy, all(0)), n);
      }
    }
  }
}
