// How top avoids sorting whole rows.
#pragma once

#include "sort.h"

namespace jragged {
namespace {

// The positions, in order, of a few keys among which are the `wanted` least: all that do not exceed the wanted-th
// least of 16 minima over disjoint parts of the row.
constexpr int kParts = 16;
int64_t Shortlist(const int32_t* keys, int64_t length, int64_t wanted, int32_t* positions) {
  constexpr int L = kLanes<int32_t>, N = kParts / L;
  Vec<int32_t> least[N];
  UNROLL for (int k = 0; k < N; ++k) least[k] = Load(keys + k * L);
  for (int64_t i = kParts; i + kParts <= length; i += kParts) {
    UNROLL for (int k = 0; k < N; ++k) least[k] = Least(least[k], Load(keys + i + k * L));
  }
  SortFew<true, N>(least);
  const int32_t bound = least[(wanted - 1) / L][(wanted - 1) % L];
  int64_t count = 0;
  for (int64_t i = 0; i < length; i += 4 * L) {
    uint64_t over = 0;
    UNROLL for (int k = 0; k < 4; ++k) over |= LaneBits(Load(keys + i + k * L) > bound) << k * L;
    uint64_t bits = ~over & ~uint64_t{0} >> (64 - Least<int64_t>(length - i, 4 * L));
    // Few are chosen, so the first three are noted with no branch on whether they exist.
    do {
      UNROLL for (int k = 0; k < 3; ++k) {
        positions[count] = i + __builtin_ctzll(bits | uint64_t{1} << 63);
        count += bits != 0, bits &= bits - 1;
      }
    } while (__builtin_expect(bits, 0));
  }
  return count;
}

struct TopScratch {
  Buffer<int32_t> positions, few, order;
  Buffer<Vec<double>> work;
};

// Writes the least keys of each row of scalars and their positions, in the rows `kept`, and into the slack.
void TopScalars(const Call& call, const Block& block, const int32_t* keys, const int32_t* kept, TopScratch& scratch,
                int32_t* best, int32_t* order) {
  using V = Vec<int32_t>;
  const int64_t rows = block.rows, begin = kept[0];
  Lookahead values(call.in[0], block.end());
  ForScalarRows<int32_t, kShortRow>(
      block, values.next(),
      [=](int64_t first, const int32_t* starts, const int32_t* lengths) LAMBDA {
        RankShortRows(keys, starts, lengths, [=](int i, V positions) LAMBDA {
          const int64_t at = kept[Least(first + i, rows)] - begin;
          Store(order + at, positions), Store(best + at, Permute(Load(keys + starts[i]), positions));
        });
      },
      [&](int64_t r, int64_t start, int64_t length) LAMBDA {
        const int64_t at = kept[r] - begin, wanted = kept[r + 1] - kept[r];
        values.Advance(length);
        const int32_t *row = keys + start, *candidates = row, *positions = nullptr;
        if (length >= kParts && wanted > 0 && wanted <= kParts && length >= 4 * wanted) {
          length = Shortlist(row, length, wanted, scratch.positions.Reserve(length + 1));
          positions = scratch.positions, candidates = scratch.few.Reserve(length);
          for (int64_t i = 0; i < length; ++i) scratch.few[i] = row[positions[i]];
        }
        int32_t* sorted = scratch.order.Reserve(length);
        SortRow<Ranked>(call, candidates, length, scratch.work, sorted);
        for (int64_t i = 0; i < wanted; ++i) {
          best[at + i] = candidates[sorted[i]], order[at + i] = positions ? positions[sorted[i]] : sorted[i];
        }
      });
}

// The least `wanted` <= N of each column of one row of wide keys, by insertion into N vectors.
template <int N>
void TopColumns(const int32_t* keys, int64_t length, int64_t width, int64_t wanted, int32_t* best, int32_t* order,
                Lookahead& ahead) {
  using V = Vec<int32_t>;
  constexpr int L = kLanes<int32_t>;
  // Last columns first, as in SortColumns.
  for (int64_t c = (width - 1) / L * L; c >= 0; c -= L) {
    V least[N], where[N] = {}, position = Splat(int32_t(length));
    UNROLL for (int k = 0; k < N; ++k) least[k] = Splat(kHighest<int32_t>);
    ahead.Advance(length * L);
    // From the row's end, so that a key goes before its equals, and so before those that stand for nothing.
    for (int64_t j = length - 1; j >= 0; --j) {
      const V key = Load(keys + j * width + c);
      position -= 1;
      UNROLL for (int k = N - 1; k >= 0; --k) {
        const V moved = k ? (key > least[k - 1] ? position : where[k - 1]) : position;
        where[k] = key > least[k] ? where[k] : moved;
        least[k] = k ? Most(least[k - 1], Least(key, least[k])) : Least(key, least[k]);
      }
    }
    UNROLL for (int k = 0; k < N; ++k) {
      if (k < wanted) Store(best + k * width + c, least[k]), Store(order + k * width + c, where[k]);
    }
  }
}

// The rows that `top` writes, which must be no longer than those it reads.
const int32_t* KeptOffsets(const Call& call, const Block& block) {
  const int32_t* kept = Elements<int32_t>(call.in[2]) + block.row;
  RequireOrdered(kept, block.rows, call.out[0].rows);
  int32_t bad = 0;
  for (int64_t r = 0; r < block.rows; ++r) bad |= kept[r + 1] - kept[r] > block.offsets[r + 1] - block.offsets[r];
  if (bad) throw Garbage();
  return kept;
}

// The slot of the results up to which this block's thread may write.
int64_t KeptLimit(const Call& call, const Block& block, const int32_t* kept) {
  return Least<int64_t>(kept[block.slot_limit - block.row], call.out[0].rows);
}

void ZeroAfterKept(const Call& call) {
  const int64_t end = Clamp(Elements<int32_t>(call.in[2])[call.in[2].rows - 1], 0, call.out[0].rows);
  for (int i = 0; i < 2; ++i) Zero(call, call.out[i], end, call.out[i].rows);
}

// As TopScalars, for keys of any width.
void TopBlock(const Call& call, const Block& block, const int32_t* keys, const int32_t* kept, TopScratch& scratch,
              int32_t* best, int32_t* order) {
  const int64_t width = call.in[0].width;
  if (width == 1) return TopScalars(call, block, keys, kept, scratch, best, order);
  Lookahead next(call.in[0], block.end());
  for (int64_t r = 0; r < block.rows; ++r) {
    const int64_t length = block.offsets[r + 1] - block.offsets[r], wanted = kept[r + 1] - kept[r];
    const int32_t* row = keys + (block.offsets[r] - block.begin()) * width;
    const int64_t at = (kept[r] - kept[0]) * width;
    if (wanted <= 10) {
      (wanted <= 4 ? TopColumns<4> : TopColumns<10>)(row, length, width, wanted, best + at, order + at, next);
      continue;
    }
    SortColumns<Ranked>(call, row, length, width, wanted, scratch.work, order + at, next);
    for (int64_t i = at; i < at + wanted * width; i += width) {
      for (int64_t c = 0; c < width; ++c) best[i + c] = row[order[i + c] * width + c];
    }
  }
}

KeyStage TopStage(const Call& call) { return {call.in[0], call.out[0], {call.in[0].type, true, true}}; }

Block OneRow(const int32_t (&offsets)[2]) { return {offsets, 1, 0, 0, 0, 1, offsets[1]}; }

// All threads choose from the pieces of one row, and then one chooses among their choices. Those stand in the row's
// order where they are equal, so ties fall as they do in an uncut row.
void TopOfPieces(const Call& call, const Block& row, int64_t pieces, int32_t wanted, int32_t* best, int32_t* order) {
  const int64_t width = call.in[0].width, size = wanted * width;
  const int32_t kept[] = {0, wanted}, all[] = {0, int32_t(pieces * wanted)};
  Buffer<int32_t> keys(pieces * size), positions(pieces * size);
  ParallelRanges(call, pieces, DivideUp(pieces, 4 * Most(call.threads, 1)), [&](int64_t first, int64_t last) {
    KeyStage stage = TopStage(call);
    TopScratch scratch;
    Buffer<int32_t> own_best(size), own_order(size);  // TopBlock writes past its results.
    for (int64_t p = first; p < last; ++p) {
      const int32_t start = row.items() * p / pieces, end = row.items() * (p + 1) / pieces;
      const int32_t piece[] = {row.offsets[0] + start, row.offsets[0] + end};
      TopBlock(call, OneRow(piece), stage.Read(OneRow(piece)), kept, scratch, own_best, own_order);
      for (int64_t i = 0; i < size; ++i) {
        keys[p * size + i] = own_best[i], positions[p * size + i] = start + own_order[i];
      }
    }
  });
  TopScratch scratch;
  TopBlock(call, OneRow(all), keys, kept, scratch, best, order);
  for (int64_t i = 0; i < size; ++i) order[i] = positions[order[i] * width + i % width];
}

// Copies the chosen elements from the operand, because a stable key does not say which zero it stands for.
OUTLINE void CopyChosen(const Call& call, const Block& block, const int32_t* kept, const int32_t* order) {
  const int64_t width = call.in[0].width;
  auto copy = [&](auto type) {
    using T = decltype(type);
    for (int64_t r = 0; r < block.rows; ++r) {
      const T* row = Elements<T>(call.in[0]) + block.offsets[r] * width;
      if (width == 1) {
        T* const out = Elements<T>(call.out[0]) + kept[r];
        const int64_t count = kept[r + 1] - kept[r];
        // Four at a time, with the last repeated, so that short rows take no branch on their lengths.
        for (int64_t i = 0; i < count; i += 4) {
          UNROLL for (int k = 0; k < 4; ++k) out[Least(i + k, count - 1)] = row[order[Least(i + k, count - 1)]];
        }
        order += count;
        continue;
      }
      for (int64_t i = kept[r] * width; i < kept[r + 1] * width; i += width) {
        for (int64_t c = 0; c < width; ++c) Elements<T>(call.out[0])[i + c] = row[*order++ * width + c];
      }
    }
  };
  const int64_t size = SizeOf(call.in[0].type);
  size == 8 ? copy(int64_t{}) : size == 4 ? copy(int32_t{}) : copy(int16_t{});
}

void TopRows(const Call& call) {
  const int64_t width = call.in[0].width;
  Rows(call, call.in[1], call.in[0]).ForWhole([&](Task& task) {
    KeyStage stage = TopStage(call);
    Writer<int32_t> writer(call.out[1]);
    Buffer<int32_t> chosen;
    TopScratch scratch;
    for (Block block; task.Next(block);) {
      const int32_t* kept = KeptOffsets(call, block);
      const int64_t begin = kept[0], end = kept[block.rows];
      const int64_t limit = KeptLimit(call, block, kept);
      int32_t *const order = writer.Open(begin, end, limit), *const best = chosen.Reserve((end - begin) * width + 1);
      const int64_t pieces = block.items() / Most(kTaskElements / 4 / width, 16 * (end - begin + 1));
      const bool is_shared = block.rows == 1 && end > begin && pieces >= 8;
      if (is_shared) {
        TopOfPieces(call, block, pieces, end - begin, best, order);
      } else {
        TopBlock(call, block, stage.Read(block), kept, scratch, best, order);
      }
      writer.Close();
      stage.Write(best, begin, end, limit);
      if (is_shared ? IsFloat(call.in[0].type) : stage.has_odd_zeros()) CopyChosen(call, block, kept, order);
    }
  });
  ZeroAfterKept(call);
}

}  // namespace
}  // namespace jragged
