#pragma once

#include "pool.h"

namespace pagewarden {

// model/backend.py describes these. The page tables are [tables * spans, entries], and the states
// [2 * spans, state pages]. States and adapters may be absent.
struct StepLayout {
  View<const std::int32_t> starts, lengths, page_tables, logit_rows, states, adapters;
};

// Some of a step's rows, sorted by adapter. Those of the base are only counted.
struct AdaptedRows {
  Index count = 0;
  std::map<Index, std::vector<Index>> by_adapter;
};

// A private copy of a layout, checked against one pool, in the forms that the operations read.
struct Step {
  Step(const Pool& pool, const StepLayout& layout);
  Step(const Step&) = delete;

  const Pool& pool;
  Index tokens = 0, longest_context = 0;
  std::vector<std::vector<Tokens>> tables;      // the spans, over each table's pages
  std::vector<std::vector<Transition>> chains;  // in each, a span reads what an earlier one writes
  AdaptedRows all_rows, wanted_rows;

 private:
  void join_spans(const std::vector<Tokens>& spans, Index entries);
  void chain_states(const std::vector<Tokens>& spans);
  void sort_rows(const std::vector<Tokens>& spans, const StepLayout& layout);

  const std::vector<std::int32_t> table_pages_, state_pages_;  // which the spans point into
};

}  // namespace pagewarden
