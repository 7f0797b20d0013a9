// The functions that make the pool, and read and write it.
#include "handles.h"  // first, as Python.h must be

#include "../attention.h"
#include "../delta_rule.h"

namespace pagewarden {
namespace {

struct PoolHandle {
  static constexpr char kName[] = "pagewarden pool";
  std::shared_ptr<Pool> pool;
};

PyObject* py_create_pool(PyObject* arguments) {
  PyObject *keys, *first_tiles;
  Py_ssize_t pages, page_size, page_bytes, tables, state_pages, tile_bytes;
  int int8;
  parse(arguments, "nnnpnOnnO", &pages, &page_size, &page_bytes, &int8, &tables, &keys,
        &state_pages, &tile_bytes, &first_tiles);
  PageLayout layout{page_size, page_bytes, int8 != 0, tables, {}, state_pages, tile_bytes, {}};
  for_each(keys, [&](PyObject* place) {
    Py_ssize_t layer, table, offset, kv_heads, head_dim;
    parse(place, "nnnnn", &layer, &table, &offset, &kv_heads, &head_dim);
    layout.keys[layer] = {table, offset, kv_heads, head_dim};
  });
  for_each(first_tiles, [&](PyObject* place) {
    Py_ssize_t layer, tile;
    parse(place, "nn", &layer, &tile);
    layout.first_tiles[layer] = tile;
  });
  return wrap(new PoolHandle{std::make_shared<Pool>(layout, pages)});
}

PyObject* py_check_step(PyObject* arguments) {
  using Table = Array<const std::int32_t, 2>;
  PyObject *handle, *starts, *lengths, *page_tables, *logit_rows, *states, *adapters;
  parse(arguments, "OOOOOOO", &handle, &starts, &lengths, &page_tables, &logit_rows, &states,
        &adapters);
  const std::shared_ptr<Pool>& pool = unwrap<PoolHandle>(handle).pool;
  return wrap(new StepHandle{
      pool,
      Step(*pool, {Integers(starts, "starts"), Integers(lengths, "lengths"),
                   Table(page_tables, "page_tables"), Integers(logit_rows, "logit_rows"),
                   Table::optional(states, "states"), Integers::optional(adapters, "adapters")})});
}

PyObject* py_attend(PyObject* arguments) {
  PyObject *handle, *cos, *sin, *query_scales, *sinks, *batch, *qkv, *out;
  Py_ssize_t layer, heads, kv_heads, head_dim, window;
  float scale, score_cap;
  int stores;
  parse(arguments, "OnnnnnffpOOOOOOO", &handle, &layer, &heads, &kv_heads, &head_dim, &window,
        &scale, &score_cap, &stores, &cos, &sin, &query_scales, &sinks, &batch, &qkv, &out);
  Device& device = *unwrap<DeviceHandle>(handle).device;
  const Input cosines(cos, "cos"), sines(sin, "sin"), input(qkv, "qkv");
  const auto scales = Floats::optional(query_scales, "query_scales");
  const auto sink_scores = Floats::optional(sinks, "sinks");
  const Output output(out, "out");
  const AttentionSpec spec{layer,     heads,       kv_heads, head_dim, window, scale,
                           score_cap, stores != 0, cosines,  sines,    scales, sink_scores};
  return launch(device, arguments, &unwrap<StepHandle>(batch).step,
                [&device, spec, x = input.view(), y = output.view()](const Step* step) {
                  attend(device, *step, spec, x, y);
                });
}

PyObject* py_recur(PyObject* arguments) {
  PyObject *handle, *convolution, *rates, *step_biases, *gain, *batch, *rows, *out;
  Py_ssize_t layer, key_heads, value_heads, key_dim, value_dim, taps;
  float eps;
  parse(arguments, "On(nnnnn)OOOOfOOO", &handle, &layer, &key_heads, &value_heads, &key_dim,
        &value_dim, &taps, &convolution, &rates, &step_biases, &gain, &eps, &batch, &rows, &out);
  Device& device = *unwrap<DeviceHandle>(handle).device;
  const Input weights(convolution, "convolution"), input(rows, "rows");
  const Floats decays(rates, "rates"), biases(step_biases, "step_biases"), gains(gain, "gain");
  const Output output(out, "out");
  const DeltaRule rule{key_heads, value_heads, key_dim, value_dim, taps};
  const DeltaSpec spec{layer, rule, weights, decays, biases, gains, eps};
  return launch(device, arguments, &unwrap<StepHandle>(batch).step,
                [&device, spec, x = input.view(), y = output.view()](const Step* step) {
                  recur(device, *step, spec, x, y);
                });
}

}  // namespace

PyMethodDef steps_functions[] = {
    {"create_pool", guarded<py_create_pool>, METH_VARARGS, nullptr},
    {"check_step", guarded<py_check_step>, METH_VARARGS, nullptr},
    {"attend", guarded<py_attend>, METH_VARARGS, nullptr},
    {"recur", guarded<py_recur>, METH_VARARGS, nullptr},
    {},
};

}  // namespace pagewarden
