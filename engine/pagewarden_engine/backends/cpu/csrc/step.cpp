#include "step.h"

#include <algorithm>

namespace pagewarden {
namespace {

std::vector<std::int32_t> checked_pages(const Pool& pool, View<const std::int32_t> ids) {
  std::vector<std::int32_t> pages(ids.data, ids.row(ids.rows));
  for (const Index page : pages) {
    require(page >= 0 && page < pool.pages, "a page id is outside the pool");
  }
  return pages;
}

// Whether a span carries on from `before`, over the same pages.
bool continues(const Tokens& before, const Tokens& span, Index page_size) {
  return before.position + before.count == span.position &&
         std::equal(span.pages, span.pages + divide_up(span.position, page_size), before.pages);
}

}  // namespace

Step::Step(const Pool& pool, const StepLayout& layout)
    : pool(pool),
      table_pages_(checked_pages(pool, layout.page_tables)),
      state_pages_(checked_pages(pool, layout.states)) {
  const Index count = layout.starts.columns, entries = layout.page_tables.columns;
  require(layout.lengths.columns == count && layout.page_tables.rows == pool.tables * count &&
              (!layout.adapters.data || layout.adapters.columns == count),
          "starts, lengths, adapters and each of the page tables must have one entry a span");
  require(!layout.states.data || layout.states.has_shape(2 * count, pool.state_pages),
          "a span must have the pages of two states");
  std::vector<Tokens> spans;
  for (Index i = 0; i < count; ++i) {
    const Index start = layout.starts.data[i], length = layout.lengths.data[i];
    require(start >= 0 && length >= 1, "a span must start at 0 or later and hold a token");
    require(pool.tables == 0 || divide_up(start + length, pool.page_size) <= entries,
            "a span runs past the end of its page table");
    spans.push_back({nullptr, tokens, start, length});
    tokens += length;
    longest_context = std::max(longest_context, start + length);
  }
  join_spans(spans, entries);
  if (!state_pages_.empty()) chain_states(spans);
  sort_rows(spans, layout);
}

// Drafted tokens arrive as a span each. Joined, they share one read of the keys.
void Step::join_spans(const std::vector<Tokens>& spans, Index entries) {
  const std::int32_t* pages = table_pages_.data();
  tables.resize(pool.tables);
  for (std::vector<Tokens>& joined : tables) {
    for (Tokens span : spans) {
      span.pages = pages;
      pages += entries;
      if (!joined.empty() && continues(joined.back(), span, pool.page_size)) {
        const Tokens& before = joined.back();
        span = {span.pages, before.row, before.position, before.count + span.count};
        joined.pop_back();
      }
      joined.push_back(span);
    }
  }
}

void Step::chain_states(const std::vector<Tokens>& spans) {
  std::map<Index, Index> writers;  // for the first page of a state, the chain that writes it
  const std::int32_t* before = state_pages_.data();
  for (const Tokens& span : spans) {
    const std::int32_t* after = before + pool.state_pages;
    const auto writer = span.position > 0 ? writers.find(*before) : writers.end();
    if (writer == writers.end()) chains.emplace_back();
    const Index chain = writer == writers.end() ? chains.size() - 1 : writer->second;
    chains[chain].push_back({span.position > 0 ? before : nullptr, after, span.row, span.count});
    writers[*after] = chain;
    before = after + pool.state_pages;
  }
}

void Step::sort_rows(const std::vector<Tokens>& spans, const StepLayout& layout) {
  const auto append = [&](AdaptedRows& rows, Index token) {
    const Index span = std::ranges::upper_bound(spans, token, {}, &Tokens::row) - spans.begin() - 1;
    const Index adapter = layout.adapters.data ? layout.adapters.data[span] : 0;
    require(adapter >= 0, "an adapter's number must not be negative");
    if (adapter > 0) rows.by_adapter[adapter].push_back(rows.count);
    ++rows.count;
  };
  for (Index token = 0; token < tokens; ++token) append(all_rows, token);
  for (Index i = 0; i < layout.logit_rows.columns; ++i) {
    const Index token = layout.logit_rows.data[i];
    require(token >= 0 && token < tokens, "a logit row is outside the step");
    append(wanted_rows, token);
  }
}

}  // namespace pagewarden
