// Forward and backward kernels that compare a row of a student's logits with a teacher's.
// kernels/head_tiles.py is the reference implementation. q and p are the student's and the teacher's probabilities.
// For a divergence that sums f(q, p) over the vocabulary, the "pull" is q df/dq, up to a multiple of q.
#pragma once

#include <algorithm>
#include <cmath>

#include "simd.h"

namespace mpo {

enum class Kind { l1, forward_kl, reverse_kl, jensen_shannon };

// Adds a row's divergence and pull to its sums, and overwrites the two rows of logits with q and the pull.
struct CompareRow {
  float* student;      // [rows, columns]
  float* teacher;      // [rows, columns]
  const float* stats;  // [2, 4, rows], over the whole vocabulary
  float* sums;         // [2, rows]
  int64_t rows, columns;
  Kind kind;
  float share;

  struct Constants {
    float q_peak, q_log_mass, p_peak, p_log_mass, log_share, log_rest;
  };

  int64_t tasks() const { return rows; }

  template <class V>
  MPO_INLINE void run(int64_t row) const {
    float *z = student + row * columns, *t = teacher + row * columns;
    const Constants c{stats[row],      std::log(stats[rows + row]), stats[4 * rows + row], std::log(stats[5 * rows + row]),
                      std::log(share), std::log1p(-share)};
    double value = sums[row], pull = sums[rows + row];
    constexpr int64_t stretch = 64 * V::lanes;  // keeps float sums short, so their error does not grow with the row
    for (int64_t start = 0; start < columns; start += stretch) {
      typename V::Floats values{}, pulls{};
      const int64_t end = std::min(start + stretch, columns);
      int64_t i = start;
      for (; i + V::lanes <= end; i += V::lanes) step<V>(z + i, t + i, V::lanes, c, values, pulls);
      if (i < end) step<V>(z + i, t + i, end - i, c, values, pulls);
      value += V::sum(values);
      pull += V::sum(pulls);
    }
    sums[row] = value, sums[rows + row] = pull;
  }

  template <class V, class Floats = typename V::Floats>
  MPO_INLINE void step(float* z, float* t, int64_t count, const Constants& c, Floats& values, Floats& pulls) const {
    constexpr float filler = -1e30f;  // finite, because its probability of 0 multiplies a difference of logarithms
    const Floats log_q = V::load(z, count, filler) - c.q_peak - c.q_log_mass;
    const Floats log_p = V::load(t, count, filler) - c.p_peak - c.p_log_mass;
    const Floats q = V::exp(log_q), p = V::exp(log_p);
    Floats value, pull;
    if (kind == Kind::l1) {
      value = q > p ? q - p : p - q;
      pull = (q > p ? q : Floats{}) - (q < p ? q : Floats{});
    } else if (kind == Kind::forward_kl) {
      value = p * (log_p - log_q);
      pull = -p;
    } else if (kind == Kind::reverse_kl) {
      value = pull = q * (log_q - log_p);
    } else {
      const Floats a = log_p + c.log_share, b = log_q + c.log_rest;
      const Floats log_mix = (a > b ? a : b) + V::log1p(V::exp(a > b ? b - a : a - b));
      pull = (1 - share) * q * (log_q - log_mix);
      value = share * p * (log_p - log_mix) + pull;
    }
    values += value;
    pulls += pull;
    V::store(z, q, count);
    V::store(t, pull, count);
  }
};

// Overwrites a row of q with the gradient of the student's logits.
struct BlendRow {
  float* q;               // [rows, columns]
  const float* pull;      // [rows, columns]
  const int64_t* labels;  // [rows]
  const float* scales;    // [3, rows]: coefficients of q, the pull and the one-hot label
  int64_t rows, columns, first_column;

  int64_t tasks() const { return rows; }

  template <class V>
  MPO_INLINE void run(int64_t row) const {
    float* z = q + row * columns;
    const float* t = pull + row * columns;
    const int64_t whole = columns - columns % V::lanes, rest = columns - whole;
    const float of_q = scales[row], of_pull = scales[rows + row];

    for (int64_t i = 0; i < whole; i += V::lanes) V::store(z + i, V::load(z + i) * of_q + V::load(t + i) * of_pull);
    V::store(z + whole, V::load(z + whole, rest) * of_q + V::load(t + whole, rest) * of_pull, rest);

    const int64_t label = labels[row] - first_column;
    if (0 <= label && label < columns) z[label] += scales[2 * rows + row];
  }
};

}  // namespace mpo
