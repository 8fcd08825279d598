// Multi-head attention, one head and a few queries at a time, so that the scores stay in cache.
// As in FlashAttention (Dao et al., 2022), the backward pass computes the weights again.
// The option allows int16, which repays its rounding only in long sequences.

enum { QUERIES = 16 * STRIP, MANY_KEYS = 128 };

// Returns one head of one example, from an array [batch, length, heads, size].
INLINE Matrix head_of(Array x, long example, long head) {
  long length = x.shape[1], size = x.shape[3], width = x.shape[2] * size;
  return (Matrix){x.data + example * length * width + head * size, length, size, width};
}

// Returns one query's row of an array [heads, queries, keys], or NULL if the array is left out.
INLINE float *bias_of(Array bias, long head, long query) {
  return bias.data ? bias.data + (head * bias.shape[1] + query) * bias.shape[2] : NULL;
}

// Returns the dot product of each row of `x` with each key, in rows of whole vectors.
static Matrix scores_of(Matrix x, Operand keys, long count) {
  Matrix scores = scratch_matrix(x.rows, parts(count, LANES) * LANES);
  multiply_rows(x, keys, ZEROS, scores);
  return some_columns(scores, 0, count);
}

// query, key, value, optionally bias [heads, queries, keys]
//   -> the output, and the logarithm of each softmax's denominator [batch, heads, queries]
KERNEL(attend) {
  long queries = in[0].shape[1], heads = in[0].shape[2], keys = in[1].shape[1];
  bool rounds = options[0] && least(queries, keys) >= MANY_KEYS;
  float scale = 1 / sqrtf(in[0].shape[3]), *log_sum = out[1].data;
  for (long pair = 0; pair < in[0].shape[0] * heads; pair++) {
    TEMPORARY;
    long example = pair / heads, head = pair % heads;
    Operand key = right_rows(head_of(in[1], example, head), rounds);
    Operand value = right_columns(head_of(in[2], example, head), rounds);
    for (long top = 0; top < queries; top += QUERIES) {
      TEMPORARY;
      Matrix y = some_rows(head_of(out[0], example, head), top, QUERIES);
      Matrix weights = scores_of(some_rows(head_of(in[0], example, head), top, QUERIES), key, keys);
      float highest[QUERIES], sums[QUERIES];
      for (long i = 0; i < y.rows; i++) {
        float *w = row(weights, i), *bias = bias_of(in[3], head, top + i);
        Vector peak = all(-INFINITY);
        EACH_VECTOR(keys) {
          Vector score = load(w + c, LANES) * scale + (bias ? load(bias + c, n) : all(0));
          score = filled(score, n, -INFINITY);
          store(w + c, score, LANES), peak = SIMD(max_ps)(peak, score);
        }
        highest[i] = max_of(peak);
      }
      for (long i = 0; i < y.rows; i++) {
        float *w = row(weights, i);
        Vector sum = all(0), peak = all(highest[i]);
        EACH_VECTOR(keys) {
          Vector weight = exponential(load(w + c, LANES) - peak);
          store(w + c, weight, LANES), sum += weight;
        }
        sums[i] = sum_of(sum);
      }
      multiply_rows(weights, value, ZEROS, y);
      for (long i = 0; i < y.rows; i++) {
        float *x = row(y, i), inverse = 1 / sums[i];
        EACH_VECTOR(y.columns) store(x + c, load(x + c, n) * inverse, n);
        *log_sum++ = highest[i] + logf(sums[i]);
      }
    }
  }
}

// query, key, value, the two results of `attend`, the output's gradient, optionally bias
//   -> the gradients of query, key, value and any bias
KERNEL(attention_gradients) {
  long queries = in[0].shape[1], heads = in[0].shape[2], keys = in[1].shape[1];
  bool rounds = options[0] && least(queries, keys) >= MANY_KEYS;
  float scale = 1 / sqrtf(in[0].shape[3]), *log_sum = in[4].data;
  if (out[3].data) zeroed(rows_of(out[3], 3));
  for (long pair = 0; pair < in[0].shape[0] * heads; pair++) {
    TEMPORARY;
    long example = pair / heads, head = pair % heads;
    Matrix d_key = head_of(out[1], example, head), d_value = head_of(out[2], example, head);
    Operand key = right_rows(head_of(in[1], example, head), rounds);
    Operand key_columns = right_columns(head_of(in[1], example, head), rounds);
    Operand value = right_rows(head_of(in[2], example, head), rounds);
    for (long top = 0; top < queries; top += QUERIES) {
      TEMPORARY;
      Matrix query = some_rows(head_of(in[0], example, head), top, QUERIES);
      Matrix y = some_rows(head_of(in[3], example, head), top, QUERIES);
      Matrix dy = some_rows(head_of(in[5], example, head), top, QUERIES);
      Matrix weights = scores_of(query, key, keys), d_scores = scores_of(dy, value, keys);
      float means[QUERIES];  // the weighted mean of the weights' gradients, which equals dy . y
      for (long i = 0; i < y.rows; i++) {
        Vector products = all(0);
        EACH_VECTOR(y.columns) products += load(row(dy, i) + c, n) * load(row(y, i) + c, n);
        means[i] = sum_of(products);
      }
      for (long i = 0; i < y.rows; i++) {
        float *w = row(weights, i), *d = row(d_scores, i), mean = means[i], offset = *log_sum++;
        float *bias = bias_of(in[6], head, top + i), *d_bias = bias_of(out[3], head, top + i);
        EACH_VECTOR(keys) {
          Vector score = load(w + c, LANES) * scale + (bias ? load(bias + c, n) : all(0));
          Vector weight = exponential(score - offset);
          Vector d_score = weight * (load(d + c, LANES) - mean);
          store(w + c, weight, LANES), store(d + c, d_score * scale, LANES);
          if (d_bias) store(d_bias + c, load(d_bias + c, n) + d_score, n);
        }
      }
      Matrix d_query = some_rows(head_of(out[0], example, head), top, QUERIES);
      multiply_rows(d_scores, key_columns, ZEROS, d_query);
      multiply_columns(d_scores, query, rounds, top ? d_key : ZEROS, d_key);
      multiply_columns(weights, dy, rounds, top ? d_value : ZEROS, d_value);
    }
  }
}
