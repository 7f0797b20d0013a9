// Compiled once for each instruction set's dot products, under the rules of kernels.cpp.
#include "integer.h"

#ifdef __AMX_INT8__
#include "amx.h"
#define TILES MatrixTiles
#else
#define TILES RegisterTiles
#endif

namespace pagewarden {

constinit const IntegerProducts TABLE = {TILES::kRows, round_row, multiply<TILES>, read_output};

}  // namespace pagewarden
