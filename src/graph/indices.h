// Sets of columns and heads, for the sharding pass.
#pragma once

#include <algorithm>
#include <iterator>
#include <numeric>
#include <vector>

#include "graph/split_points.h"

namespace sluice::sharding {

// Of columns or heads, in the unsharded graph's numbering. Ascending.
using Indices = std::vector<int>;

inline Indices indices_of(ColumnRange range) {
  Indices indices(range.count);
  std::iota(indices.begin(), indices.end(), range.first);
  return indices;
}

inline Indices all(int count) { return indices_of({0, count}); }

inline Indices union_of(const Indices& a, const Indices& b) {
  Indices both;
  std::ranges::set_union(a, b, std::back_inserter(both));
  return both;
}

// The groups of `length` consecutive indices that hold any of them.
inline Indices groups_touched(Indices indices, int length) {
  for (int& index : indices) index /= length;
  indices.erase(std::unique(indices.begin(), indices.end()), indices.end());
  return indices;
}

inline Indices members(const Indices& groups, int length, int offset = 0) {
  Indices indices;
  for (const int group : groups) {
    for (int i = 0; i < length; ++i) indices.push_back(offset + group * length + i);
  }
  return indices;
}

inline std::vector<int> indices_in(const Indices& held, std::vector<int> indices) {
  for (int& index : indices) index = static_cast<int>(std::ranges::lower_bound(held, index) - held.begin());
  return indices;
}

inline std::vector<float> picked(const std::vector<float>& values, const Indices& indices) {
  std::vector<float> result;
  if (values.empty()) return result;
  for (const int index : indices) result.push_back(values[index]);
  return result;
}

// GQA needs equally many query heads on each KV head. If `heads` are not so, this takes all the query heads
// of each.
inline Indices with_equal_gqa_groups(const Indices& heads, const Indices& key_heads, int queries_per_kv) {
  const auto is_even = [&](int key) {
    return std::ranges::count(heads, key, [&](int head) { return head / queries_per_kv; }) *
               key_heads.size() ==
           heads.size();
  };
  return std::ranges::all_of(key_heads, is_even) ? heads : members(key_heads, queries_per_kv);
}

}  // namespace sluice::sharding
