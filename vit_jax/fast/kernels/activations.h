// The exact GELU, alone or after a scale and a bias for each channel, with its gradients.

typedef struct {
  Vector distribution, density;
} Normal;

// Returns the standard normal distribution at x, to 1e-7 (Abramowitz and Stegun, 26.2.17).
INLINE Normal normal_at(Vector x) {
  Vector density = exponential(-0.5f * x * x - 0.918938533f);
  Vector t = 1 / (1 + 0.2316419f * absolute(x));
  Vector higher = 1.781477937f + t * (-1.821255978f + t * 1.330274429f);
  Vector tail = density * t * (0.319381530f + t * (-0.356563782f + t * higher));
  return (Normal){where(x < 0, tail, 1 - tail), density};
}

INLINE Vector gelu_slope(Vector x) {
  Normal normal = normal_at(x);
  return normal.distribution + x * normal.density;
}

KERNEL(gelu) {
  float *x = in[0].data, *y = out[0].data;
  EACH_VECTOR(in[0].size) store(y + c, load(x + c, n) * normal_at(load(x + c, n)).distribution, n);
}

// x, dy -> dx
KERNEL(gelu_gradient) {
  float *x = in[0].data, *dy = in[1].data, *dx = out[0].data;
  EACH_VECTOR(in[0].size) store(dx + c, load(dy + c, n) * gelu_slope(load(x + c, n)), n);
}

// x [rows, width], scale, bias -> gelu(x scale + bias)
KERNEL(affine_gelu) {
  Matrix x = rows_of(in[0], 2), y = rows_of(out[0], 2);
  for (long i = 0; i < x.rows; i++) EACH_VECTOR(x.columns) {
    Vector z = fused(load(row(x, i) + c, n), load(in[1].data + c, n), load(in[2].data + c, n));
    store(row(y, i) + c, z * normal_at(z).distribution, n);
  }
}

// x, scale, bias, dy -> the gradient of x, and those of the bias and the scale [2, width]
KERNEL(affine_gelu_gradients) {
  Matrix x = rows_of(in[0], 2), dy = rows_of(in[3], 2), dx = rows_of(out[0], 2);
  Matrix totals = zeroed(rows_of(out[1], 2));
  for (long top = 0; top < x.rows; top += 16) EACH_VECTOR(x.columns) {
    Vector scale = load(in[1].data + c, n), bias = load(in[2].data + c, n), sums[2] = {0};
    for (long i = top; i < least(top + 16, x.rows); i++) {
      Vector value = load(row(x, i) + c, n);
      Vector dz = load(row(dy, i) + c, n) * gelu_slope(fused(value, scale, bias));
      store(row(dx, i) + c, dz * scale, n);
      sums[0] += dz, sums[1] += dz * value;
    }
    for (int j = 0; j < 2; j++) store(row(totals, j) + c, load(row(totals, j) + c, n) + sums[j], n);
  }
}
