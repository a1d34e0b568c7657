// Conversions and matrix products, quick enough to train a real model with.

#include <algorithm>
#include <cstring>

#include "driver.h"

namespace stand_in {

namespace {

struct Bf16 {
  uint16_t bits;

  explicit Bf16(float value) {
    uint32_t wide;
    memcpy(&wide, &value, sizeof wide);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }

  operator float() const {
    uint32_t wide = uint32_t(bits) << 16;
    float value;
    return memcpy(&value, &wide, sizeof value), value;
  }
};

// Calls `work` with `data` as a pointer to its type.
template <typename Work>
void typed(const void* data, cudaDataType type, Work work) {
  void* elements = const_cast<void*>(data);
  if (type == CUDA_R_32F) return work(static_cast<float*>(elements));
  type == CUDA_R_16BF ? work(static_cast<Bf16*>(elements)) : work(static_cast<_Float16*>(elements));
}

// The tile that is kept in registers, and the blocks that are kept in the caches.
constexpr int64_t ROWS = 6, COLUMNS = 16, DEPTH = 256, WIDTH = 512;
typedef float Lanes __attribute__((vector_size(COLUMNS / 2 * sizeof(float)), aligned(sizeof(float))));

// Copies `lines` lines of `depth` elements so that a step along them is SIDE floats, with zeros for the missing ones.
template <int64_t SIDE>
void pack(Matrix from, int64_t first, int64_t lines, int64_t start, int64_t depth, float* to) {
  if (lines < SIDE) std::fill_n(to, SIDE * depth, 0.f);
  typed(from.data, from.type, [&](auto* data) {
    data += first * from.row_stride + start * from.column_stride;
    for (int64_t step = 0; step < depth; step++) {
      for (int64_t line = 0; line < lines; line++) to[step * SIDE + line] = data[line * from.row_stride + step * from.column_stride];
    }
  });
}

void add_tile(const float* a, const float* b, int64_t depth, float* c, int64_t stride, int64_t rows, int64_t columns) {
  Lanes sums[ROWS][2] = {};
  for (int64_t step = 0; step < depth; step++) {
    const Lanes* line = reinterpret_cast<const Lanes*>(b + step * COLUMNS);
    for (int row = 0; row < ROWS; row++) sums[row][0] += a[step * ROWS + row] * line[0], sums[row][1] += a[step * ROWS + row] * line[1];
  }
  float tile[ROWS][COLUMNS];
  for (int row = 0; row < ROWS; row++) reinterpret_cast<Lanes*>(tile[row])[0] = sums[row][0], reinterpret_cast<Lanes*>(tile[row])[1] = sums[row][1];
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t column = 0; column < columns; column++) c[row * stride + column] += tile[row][column];
  }
}

}  // namespace

void widen(const void* from, cudaDataType type, float* to, size_t count) {
  typed(from, type, [&](auto* elements) { std::copy_n(elements, count, to); });
}

void narrow(const float* from, void* to, cudaDataType type, size_t count) {
  typed(to, type, [&](auto* elements) {
    for (size_t at = 0; at < count; at++) elements[at] = std::remove_pointer_t<decltype(elements)>(from[at]);
  });
}

void add_product(int64_t m, int64_t n, int64_t k, Matrix a, Matrix b, float* c, int64_t c_row_stride) {
  static thread_local std::vector<float> left(ROWS * DEPTH), right(WIDTH * DEPTH);
  std::swap(b.row_stride, b.column_stride);
  for (int64_t first = 0; first < n; first += WIDTH) {
    for (int64_t start = 0, width = std::min(WIDTH, n - first); start < k; start += DEPTH) {
      int64_t depth = std::min(DEPTH, k - start);
      for (int64_t at = 0; at < width; at += COLUMNS) pack<COLUMNS>(b, first + at, std::min(COLUMNS, width - at), start, depth, &right[at * depth]);
      for (int64_t row = 0; row < m; row += ROWS) {
        int64_t rows = std::min(ROWS, m - row);
        pack<ROWS>(a, row, rows, start, depth, left.data());
        for (int64_t at = 0; at < width; at += COLUMNS) {
          add_tile(left.data(), &right[at * depth], depth, c + row * c_row_stride + first + at, c_row_stride, rows, std::min(COLUMNS, width - at));
        }
      }
    }
  }
}

}  // namespace stand_in
