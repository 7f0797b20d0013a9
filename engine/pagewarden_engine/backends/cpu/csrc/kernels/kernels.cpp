// Compiled once for each instruction set. Everything but the table has internal linkage, and the
// standard library's templates stay out, so no code built with wide instructions can be shared.
#include "attention.h"
#include "matmul.h"
#include "rounding.h"
#include "sampling.h"

namespace pagewarden {
namespace {

void add_norm(float* residual, const float* update, const float* weight, float eps, Index width,
              float* out) {
  Vec squares{};
  for (Index i = 0; i < width; i += kLanes) {
    Vec x = load_first(residual + i, width - i);
    if (update) {
      x += load_first(update + i, width - i);
      store_first(residual + i, x, width - i);
    }
    squares = multiply_add(x, x, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum_of_lanes(squares) / width + eps);
  for (Index i = 0; i < width; i += kLanes) {
    const Index left = width - i;
    store_first(out + i, load_first(residual + i, left) * scale * load_first(weight + i, left),
                left);
  }
}

}  // namespace

constinit const Kernels TABLE = {
    .lanes = kLanes,
    .tile_rows = kTileRows,
    .products = {pack_rows<Plain<float>>, multiply},
    .read_output = read_output,
    .round_weights = round_weights,
    .add_norm = add_norm,
    .write_cache = write_cache,
    .attend = attend,
    .attend_tile = attend_tile,
    .merge_tiles = merge_tiles,
    .draw = draw,
    .normalizers = normalizers,
};

}  // namespace pagewarden
