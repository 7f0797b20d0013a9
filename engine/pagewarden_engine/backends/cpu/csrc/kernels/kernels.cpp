// Compiled once for each instruction set. Everything but the table has internal linkage, and the
// standard library's templates stay out, so no code built with wide instructions can be shared.
#include "attention.h"
#include "delta_rule.h"
#include "low_rank.h"
#include "matmul.h"
#include "rounding.h"
#include "rows.h"
#include "sampling.h"

namespace pagewarden {

constinit const Kernels TABLE = {
    .lanes = kLanes,
    .tile_rows = kTileRows,
    .products = {pack_rows<Plain<float>>, multiply},
    .read_output = read_output,
    .round_weights = round_weights,
    .add_norm = add_norm,
    .add = add,
    .gate = gate,
    .soft_cap = soft_cap,
    .add_product = add_product,
    .recur = recur,
    .write_cache = write_cache,
    .attend = attend,
    .attend_tile = attend_tile,
    .merge_tiles = merge_tiles,
    .draw = draw,
    .normalizers = normalizers,
};

}  // namespace pagewarden
