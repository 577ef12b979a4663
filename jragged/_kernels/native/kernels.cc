// The table of kernels. This file is compiled once for each instruction set, with JRAGGED_ENTRY naming its entry point.
// All else in it has internal linkage, so the copies cannot be mixed up.
#include "attention.h"
#include "bag.h"
#include "copy.h"
#include "draws.h"
#include "gather.h"
#include "matmul.h"
#include "offsets.h"
#include "order.h"
#include "positions.h"
#include "segments.h"
#include "select.h"
#include "softmax.h"

bool jragged::JRAGGED_ENTRY(const Call& call) {
  static constexpr struct {
    const char* name;
    void (*run)(const Call&);
  } kKernels[] = {
      {"reduce", Reduce},
      {"argreduce", ArgReduce},
      {"draw", Draw},
      {"centered", Centered},
      {"with_row", WithRow},
      {"scan", ScanKernel},
      {"softmax", Softmax},
      {"softmax_slope", SoftmaxSlope},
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
      {"choose_rows", ChooseRows},
      {"longest", Longest},
      {"group", Group},
      {"sort", Sort},
      {"argsort", ArgSort},
      {"top", Top},
      {"matmul", RowMatmul},
      {"outer", RowOuter},
      {"bag_sum", Bag<false>},
      {"bag_max", Bag<true>},
      {"bag_dots", BagDots},
      {"attention", AttentionForward},
      {"attention_backward", AttentionBackward},
  };
  for (const auto& kernel : kKernels) {
    if (Is(call.kernel, kernel.name)) return kernel.run(call), true;
  }
  return false;
}
