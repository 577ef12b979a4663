"""Ragged arrays for JAX: rows of different lengths that work under jit, vmap and grad."""

# Every name below without an underscore is public. `name as name` tells type checkers so.
import sys as _sys
import typing as _typing

from jragged import _display, _pickles, _protocols, linalg as linalg, nn as nn, random as random, testing as testing  # noqa: F401
from jragged._array import Ragged as Ragged
from jragged._asarray import asarray as asarray
from jragged._checked import CheckResult as CheckResult, checked as checked
from jragged._core.options import kernels as kernels, options as options
from jragged._files.batches import batches as batches
from jragged._files.memmap import open_memmap as open_memmap
from jragged._files.whole import load as load, save as save
from jragged._files.writer import open_writer as open_writer
from jragged._fusing import fuse as fuse
from jragged._interop.arrow import from_arrow as from_arrow, to_arrow as to_arrow
from jragged._interop.awkward import to_awkward as to_awkward
from jragged._interop.flat_table import to_table as to_table
from jragged._interop.grouping import group_by as group_by
from jragged._interop.torch import to_torch as to_torch
from jragged._mapping import map_elements as map_elements, map_flat as map_flat, vmap as vmap
from jragged._ops import methods as _methods  # noqa: F401
from jragged._ops.along.cumulative import (
    associative_scan as associative_scan,
    cummax as cummax,
    cummin as cummin,
    cumprod as cumprod,
    cumsum as cumsum,
    positions as positions,
)
from jragged._ops.along.order import (
    argsort as argsort,
    sort as sort,
    top_k as top_k,
    unique as unique,
)
from jragged._ops.along.rank import rank as rank
from jragged._ops.along.rolling import rolling as rolling
from jragged._ops.along.searching import interp as interp, isin as isin, searchsorted as searchsorted
from jragged._ops.along.shift import shift as shift
from jragged._ops.along.softmax import log_softmax as log_softmax, softmax as softmax
from jragged._ops.building.fill import (
    arange as arange,
    full as full,
    full_like as full_like,
    ones_like as ones_like,
    zeros_like as zeros_like,
)
from jragged._ops.building.from_buffer import frombuffer as frombuffer
from jragged._ops.building.from_values import (
    from_lengths as from_lengths,
    from_offsets as from_offsets,
    from_padded as from_padded,
    from_segment_ids as from_segment_ids,
)
from jragged._ops.building.records import zip as zip
from jragged._ops.elements.compare import allclose as allclose, array_equal as array_equal, isclose as isclose
from jragged._ops.elements.elementwise import (
    abs as abs,
    absolute as absolute,
    acos as acos,
    acosh as acosh,
    add as add,
    arccos as arccos,
    arccosh as arccosh,
    arcsin as arcsin,
    arcsinh as arcsinh,
    arctan as arctan,
    arctan2 as arctan2,
    arctanh as arctanh,
    asin as asin,
    asinh as asinh,
    atan as atan,
    atan2 as atan2,
    atanh as atanh,
    bitwise_and as bitwise_and,
    bitwise_invert as bitwise_invert,
    bitwise_left_shift as bitwise_left_shift,
    bitwise_or as bitwise_or,
    bitwise_right_shift as bitwise_right_shift,
    bitwise_xor as bitwise_xor,
    ceil as ceil,
    clip as clip,
    conj as conj,
    conjugate as conjugate,
    copysign as copysign,
    cos as cos,
    cosh as cosh,
    divide as divide,
    equal as equal,
    exp as exp,
    expm1 as expm1,
    floor as floor,
    floor_divide as floor_divide,
    greater as greater,
    greater_equal as greater_equal,
    hypot as hypot,
    imag as imag,
    invert as invert,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    left_shift as left_shift,
    less as less,
    less_equal as less_equal,
    log as log,
    log1p as log1p,
    log2 as log2,
    log10 as log10,
    logaddexp as logaddexp,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
    maximum as maximum,
    minimum as minimum,
    mod as mod,
    multiply as multiply,
    nan_to_num as nan_to_num,
    negative as negative,
    nextafter as nextafter,
    not_equal as not_equal,
    positive as positive,
    pow as pow,
    power as power,
    real as real,
    reciprocal as reciprocal,
    remainder as remainder,
    right_shift as right_shift,
    round as round,
    sign as sign,
    signbit as signbit,
    sin as sin,
    sinh as sinh,
    sqrt as sqrt,
    square as square,
    subtract as subtract,
    tan as tan,
    tanh as tanh,
    true_divide as true_divide,
    trunc as trunc,
    where as where,
)
from jragged._ops.reducing.histogram import histogram as histogram
from jragged._ops.reducing.reduce import (
    all as all,
    any as any,
    argmax as argmax,
    argmin as argmin,
    count_nonzero as count_nonzero,
    logsumexp as logsumexp,
    max as max,
    mean as mean,
    median as median,
    min as min,
    percentile as percentile,
    prod as prod,
    quantile as quantile,
    std as std,
    sum as sum,
    var as var,
)
from jragged._ops.reducing.weighted import average as average, trapezoid as trapezoid
from jragged._ops.reducing.without_nan import (
    nanargmax as nanargmax,
    nanargmin as nanargmin,
    nanmax as nanmax,
    nanmean as nanmean,
    nanmedian as nanmedian,
    nanmin as nanmin,
    nanquantile as nanquantile,
    nanstd as nanstd,
    nansum as nansum,
    nanvar as nanvar,
)
from jragged._ops.reshaping.combine import (
    argcartesian as argcartesian,
    argcombinations as argcombinations,
    cartesian as cartesian,
    combinations as combinations,
)
from jragged._ops.reshaping.concatenate import append as append, concatenate as concatenate
from jragged._ops.reshaping.dense import (
    padding_mask as padding_mask,
    segment_ids as segment_ids,
    to_padded as to_padded,
)
from jragged._ops.reshaping.pieces import chunk as chunk, repeat as repeat, run_lengths as run_lengths, split as split
from jragged._ops.reshaping.reshape import (
    flatten as flatten,
    ravel as ravel,
    stack as stack,
    unflatten as unflatten,
    unstack as unstack,
    windows as windows,
)
from jragged._ops.selecting.filter import filter as filter
from jragged._ops.selecting.slicing import diff as diff, flip as flip, roll as roll
from jragged._ops.selecting.take import take as take
from jragged._ops.selecting.take_along import pick as pick, take_along_axis as take_along_axis
from jragged._sharding import all_to_all as all_to_all, shard as shard, unshard as unshard

__version__ = "0.2.0"

_protocols.install(_sys.modules[__name__])

if not _typing.TYPE_CHECKING:
    __all__ = sorted(name for name in globals() if not name.startswith("_"))
    _pickles.keep_loading({name: globals()[name] for name in __all__})
