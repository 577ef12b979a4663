// The table of kernels. This file is compiled once for each instruction set, with JRAGGED_ENTRY naming its entry point.
// All else in it has internal linkage, so the copies cannot be mixed up.
//
// The AVX-512 copy holds only the kernels that arithmetic or shuffling bounds. The rest load rows at any address, where
// every 64-byte vector straddles two cache lines and short rows fill few lanes, so their AVX2 copy is faster.
#include "kernels/attention.h"
#include "kernels/bag.h"
#include "kernels/draws.h"
#include "generated.h"
#include "kernels/matmul.h"
#ifndef __AVX512F__
#include "kernels/copy.h"
#include "kernels/gather.h"
#include "kernels/offsets.h"
#include "kernels/ordering/order.h"
#include "kernels/ordering/search.h"
#include "kernels/overlay.h"
#include "kernels/positions.h"
#include "kernels/rolling.h"
#include "kernels/segments.h"
#include "kernels/select.h"
#include "kernels/softmax.h"
#include "kernels/ties.h"
#endif

bool jragged::JRAGGED_ENTRY(const Call& call) {
  static constexpr struct {
    const char* name;
    void (*run)(const Call&);
  } kKernels[] = {
      {"bag_sum", Bag<false>},
      {"draw", Draw},
      {"fused", Generated},
      {"matmul", RowMatmul},
      {"outer", RowOuter},
      {"attention", AttentionForward},
      {"attention_backward", AttentionBackward},
#ifndef __AVX512F__
      {"reduce", Reduce},
      {"argreduce", ArgReduce},
      {"centered", Centered},
      {"with_row", WithRow},
      {"scan", ScanKernel},
      {"overlay_sum", OverlaySum},
      {"rolling_std", RollingStd},
      {"tie_jvp", TieJvp},
      {"softmax", Softmax},
      {"softmax_jvp", SoftmaxJvp},
      {"expand", Expand},
      {"prefix", PrefixKernel},
      {"ranges", Ranges},
      {"add_ranges", AddRanges},
      {"gather", Gather},
      {"scatter_add", ScatterAdd},
      {"any", Any},
      {"compress", Compress},
      {"ranks", Ranks},
      {"join", Join},
      {"pair_members", Pairs},
      {"pair_sums", PairSums},
      {"choose_rows", ChooseRows},
      {"longest", Longest},
      {"failure", RequireEnds},
      {"damage", RequireRows},
      {"group", Group},
      {"sort", Sort},
      {"sort_at", Sort},
      {"argsort", ArgSort},
      {"top", Top},
      {"search", Search},
      {"bag_max", Bag<true>},
      {"bag_dots", BagDots},
#endif
  };
  for (const auto& kernel : kKernels) {
    if (Is(call.kernel, kernel.name)) return kernel.run(call), true;
  }
#ifdef __AVX512F__
  return RunAvx2(call);
#else
  return false;
#endif
}
