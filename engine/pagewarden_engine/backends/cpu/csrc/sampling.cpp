#include "sampling.h"

#include <algorithm>
#include <cmath>

namespace pagewarden {
namespace {

// Calls f(index, logits, scratch) for each wanted row.
template <class F>
void for_each_row(Device& device, const LogitRows& from, const F& f) {
  require(from.logits.columns > 0 && from.ceilings.columns == from.logits.columns,
          "each logit of a row needs a ceiling");
  const std::vector<std::int32_t> rows(from.rows.data, from.rows.data + from.rows.columns);
  for (const Index row : rows) {
    require(row >= 0 && row < from.logits.rows, "a row is outside the logits");
  }
  const Index size = 2 * round_up(from.logits.columns, kDrawTile);
  float* scratch = device.scratch.reserve<float>(device.threads.size() * size);
  device.threads.run(rows.size(), [&](Index i, int thread) {
    f(i, from.logits.row(rows[i]), scratch + thread * size);
  });
}

// An insertion sort, since few logits ever reach the list.
void find_likeliest(const float* logits, View<const float> ceilings, std::int32_t* ids,
                    Index count) {
  std::fill_n(ids, count, -1);
  float lowest = -INFINITY;
  for (Index id = 0; id < ceilings.columns; ++id) {
    if (!(logits[id] > lowest) || ceilings.data[id] < 0) continue;
    Index place = count - 1;
    for (; place > 0 && (ids[place - 1] < 0 || logits[id] > logits[ids[place - 1]]); --place) {
      ids[place] = ids[place - 1];
    }
    ids[place] = id;
    if (ids[count - 1] >= 0) lowest = logits[ids[count - 1]];
  }
}

}  // namespace

void draw(Device& device, const LogitRows& from, View<const double> settings,
          View<std::int32_t> tokens, View<float> checks) {
  const Index count = from.rows.columns;
  require(settings.has_shape(count, 6) && tokens.columns == count && checks.has_shape(count, 2),
          "each row needs six settings, a token and two checks");
  for_each_row(device, from, [&](Index i, const float* scores, float* scratch) {
    const double* each = settings.row(i);
    RowChecks found;
    tokens.data[i] =
        device.kernels.draw(scores, from.ceilings.data, from.logits.columns,
                            {each[0], each[1], each[2], each[3], each[4], each[5]}, scratch, found);
    checks.row(i)[0] = found.sum;
    checks.row(i)[1] = found.peak;
  });
}

void summarize(Device& device, const LogitRows& from, View<float> normalizers,
               View<std::int32_t> likeliest) {
  require(normalizers.has_shape(from.rows.columns, 2) && likeliest.rows == from.rows.columns,
          "each row needs two normalizers and a row of ids");
  for_each_row(device, from, [&](Index i, const float* logits, float* scratch) {
    const Normalizers found = device.kernels.normalizers(logits, from.logits.columns, scratch);
    normalizers.row(i)[0] = found.peak;
    normalizers.row(i)[1] = found.log_sum;
    if (likeliest.columns > 0) {
      find_likeliest(logits, from.ceilings, likeliest.row(i), likeliest.columns);
    }
  });
}

}  // namespace pagewarden
