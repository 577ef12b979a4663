// A small matrix product, and the two kernels that apply it row by row.
#pragma once

#include "runs.h"

namespace jragged {
namespace {

template <class T>
struct Matrix {
  const T* data;
  int64_t down, across;  // The distances to the next row and the next column.
  Matrix Transposed() const { return {data, across, down}; }
};

constexpr int kPanel = kBytes == 64 ? 4 : 2, kDepth = 256;

// Up to M rows and N vectors of the product, held in registers.
template <int M, int N, class T>
__attribute__((noinline)) void ProductTile(Matrix<T> a, const T* panel, int64_t rows, int64_t columns, int64_t depth,
                                           T* c, int64_t down, bool add) {
  Vec<T> sums[M][N];
  const T* row[M];
  UNROLL for (int i = 0; i < M; ++i) {
    row[i] = a.data + Least<int64_t>(i, rows - 1) * a.down;
    UNROLL for (int j = 0; j < N; ++j) sums[i][j] = Vec<T>{};
  }
  _Pragma("GCC unroll 2") for (int64_t k = 0, at = 0; k < depth; ++k, at += a.across, panel += kPanel * kLanes<T>) {
    UNROLL for (int i = 0; i < M; ++i) {
      const Vec<T> x = Splat(row[i][at]);
      UNROLL for (int j = 0; j < N; ++j) sums[i][j] += x * Load(panel + j * kLanes<T>);
    }
  }
  T edge[N * kLanes<T>];
  UNROLL for (int i = 0; i < M; ++i) {
    if (i >= rows) break;
    T* to = c + i * down;
    if (columns == N * kLanes<T>) {
      UNROLL for (int j = 0; j < N; ++j)
          Store(to + j * kLanes<T>, add ? Load(to + j * kLanes<T>) + sums[i][j] : sums[i][j]);
    } else {
      UNROLL for (int j = 0; j < N; ++j) Store(edge + j * kLanes<T>, sums[i][j]);
      for (int64_t j = 0; j < columns; ++j) to[j] = add ? to[j] + edge[j] : edge[j];
    }
  }
}

template <int N, class T>
void ProductPanel(Matrix<T> a, const T* panel, int64_t m, int64_t columns, int64_t depth, T* c, int64_t down,
                  bool add) {
  for (int64_t i = 0; i < m; i += 6, a.data += 6 * a.down, c += 6 * down) {
    if (m - i > 3)
      ProductTile<6, N>(a, panel, m - i, columns, depth, c, down, add);
    else
      ProductTile<3, N>(a, panel, m - i, columns, depth, c, down, add);
  }
}

// Copies `depth` rows and `columns` columns of b into a panel. Its other columns repeat the last or are zeros.
template <class T>
void Pack(Matrix<T> b, int64_t depth, int64_t columns, T* panel) {
  constexpr int kWidth = kPanel * kLanes<T>;
  int64_t k = 0;
  if (b.across == 1 && columns == kWidth) {
    for (; k < depth; ++k) std::memcpy(panel + k * kWidth, b.data + k * b.down, kWidth * sizeof(T));
  }
  for (; b.down == 1 && k + kLanes<T> <= depth; k += kLanes<T>) {
    for (int64_t j = 0; j < (columns > kLanes<T> ? kWidth : kLanes<T>); j += kLanes<T>) {
      Vec<T> v[kLanes<T>];
      UNROLL for (int i = 0; i < kLanes<T>; ++i) v[i] = Load(b.data + Least(j + i, columns - 1) * b.across + k);
      Transpose(v);
      UNROLL for (int i = 0; i < kLanes<T>; ++i) Store(panel + (k + i) * kWidth + j, v[i]);
    }
  }
  for (; k < depth; ++k) {
    std::memset(panel + k * kWidth, 0, kWidth * sizeof(T));
    for (int64_t j = 0; j < columns; ++j) panel[k * kWidth + j] = b.data[k * b.down + j * b.across];
  }
}

// c[m, n] = a[m, k] b[k, n], or with `add` c += that. With `padded`, c has room for whole vectors in each row.
template <class T>
void Multiply(Matrix<T> a, Matrix<T> b, int64_t m, int64_t n, int64_t k, T* c, int64_t down, bool add,
              bool padded = false) {
  if (n == 1 && a.across == 1 && b.down == 1 && k <= 4 * kDepth && !padded) {
    // A matrix times a vector would leave all lanes of a tile but one idle.
    for (int64_t i = 0; i < m; ++i) c[i * down] = (add ? c[i * down] : 0) + Dot(a.data + i * a.down, b.data, k);
    return;
  }
  alignas(64) T panel[kDepth * kPanel * kLanes<T>];
  for (int64_t first = 0; first < k || first == 0; first += kDepth, add = true) {
    const int64_t depth = Least<int64_t>(kDepth, k - first);
    const Matrix<T> part{a.data + first * a.across, a.down, a.across};
    for (int64_t j = 0; j < n; j += kPanel * kLanes<T>) {
      const int64_t columns = Least<int64_t>(kPanel * kLanes<T>, n - j);
      Pack<T>({b.data + first * b.down + j * b.across, b.down, b.across}, depth, columns, panel);
      if (columns <= kLanes<T>)
        ProductPanel<1>(part, panel, m, padded ? kLanes<T> : columns, depth, c + j, down, add);
      else
        ProductPanel<kPanel>(part, panel, m, padded ? kPanel * kLanes<T> : columns, depth, c + j, down, add);
    }
  }
}

template <class T>
void RowMatmulOf(const Call& call) {
  const int32_t* offsets = OrderedOffsets(call.in[2], call.in[0]);
  const auto [heads, m, n] = call.in[1].dims;
  const Floats<T> values(call, call.in[0], true), matrices(call, call.in[1], true), out(call, call.out[0], false);
  ForRuns(call, offsets, call.in[1].rows, 192,
          [&, heads = heads, m = m, n = n](int64_t row, int64_t first, int64_t items) {
            for (int64_t h = 0; h < heads; ++h) {
              Multiply<T>({values[first] + h * m, heads * m, 1}, {matrices[row] + h * m * n, n, 1}, items, n, m,
                       out[first] + h * n, heads * n, false);
            }
          });
  Zero(call, out.array(), offsets[call.in[1].rows], call.out[0].rows);
  out.WriteBack();
}

void RowMatmul(const Call& call) {
  WithFloat(call.in[0].type, [&](auto zero) { RowMatmulOf<decltype(zero)>(call); });
}

template <class T>
void RowOuterOf(const Call& call) {
  const int32_t* offsets = OrderedOffsets(call.in[2], call.in[0]);
  const int64_t heads = call.out[0].dims[0], m = call.out[0].dims[1], n = call.out[0].dims[2];
  const int64_t kBand = 96, bands = DivideUp(m, kBand), jobs = call.out[0].rows * heads * bands;
  const Floats<T> left(call, call.in[0], true), right(call, call.in[1], true), out(call, call.out[0], false);
  ParallelRanges(call, jobs, 1 + jobs / 1024, [&](int64_t begin, int64_t end) {
    for (int64_t job = begin; job < end; ++job) {
      const int64_t i = job % bands * kBand, h = job / bands % heads, row = job / bands / heads, first = offsets[row];
      const int64_t stop = offsets[row + 1], band = Least(kBand, m - i);
      T* to = out[row] + (h * m + i) * n;
      LongSum sum(to, stop - first > kLongSum ? band : 0, n, n);
      for (int64_t at = first; at == first || at < stop; at += kLongSum) {
        Multiply<T>({left[at] + h * m + i, 1, heads * m}, {right[at] + h * n, heads * n, 1}, band, n,
                 Least(kLongSum, stop - at), to, n, false);
        sum.Take();
      }
      sum.Finish();
    }
  });
  out.WriteBack();
}

void RowOuter(const Call& call) {
  WithFloat(call.in[0].type, [&](auto zero) { RowOuterOf<decltype(zero)>(call); });
}

}  // namespace
}  // namespace jragged
