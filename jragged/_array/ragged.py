"""The `Ragged` pytree.

A method that runs an op is only declared here, with its types and its docstring, because the ops are built on this
class. `_ops.methods`, `_display` and `_protocols` give those methods their bodies, through `implement`.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from types import EllipsisType, ModuleType
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias, cast, overload

import jax
import jax.export
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike, DTypeLike

from jragged._array import flax_state, signatures
from jragged._array.signatures import Axis as Axis, P, Reduction
from jragged._checks.failures import DAMAGE_FIX
from jragged._core.placement import Device

Values: TypeAlias = Any
"""An array `[capacity, *item]`, a `Ragged`, or a dict of these."""

Capacity: TypeAlias = int | tuple[int | None, ...] | None
Fill: TypeAlias = ArrayLike | dict[str, Any]


class Known(NamedTuple):
    """What the op that made an array found out, which spares the next op some work.

    It is no part of the pytree, so it does not outlast the trace, and losing it never changes a result.

    Attributes:
        equal_offsets: Other offsets that this array's own have been checked against.
        is_valid: Whether the offsets, and all those inside, are known to describe the values. See `validity`.
    """

    equal_offsets: tuple[Array, ...] = ()
    is_valid: bool = False


class Updates(Protocol):
    """What `x.at[index]` offers."""

    def set(self, value: Any, /) -> Ragged: ...
    def add(self, value: Any, /) -> Ragged: ...
    def multiply(self, value: Any, /) -> Ragged: ...
    def get(self, *, fill_value: Fill | None = None) -> Any: ...
    def min(self, value: Any, /) -> Ragged: ...
    def max(self, value: Any, /) -> Ragged: ...


class Indexer(Protocol):
    """What `x.at` offers."""

    def __getitem__(self, key: Any) -> Updates: ...


def _operator() -> Callable[[Ragged, Any], Ragged]:
    """Declares a binary operator."""

    def method(self: Ragged, other: Any) -> Ragged: ...

    return method


def _reduction(name: str, arguments: Callable[P, None]) -> Reduction[P]:
    """Declares a reduction that takes `arguments`."""

    def method(self: Ragged, axis: Axis = None, **options: Any) -> Any: ...

    method.__doc__ = f"""The same as `jragged.{name}(x, axis, ...)`.

    Examples:
        >>> jrg.asarray([[1, 2], [3]]).{name}(axis=1).shape
        (2,)
    """
    return cast(Reduction[P], method)


def _quantile(arguments: Callable[P, None]) -> Reduction[P]:
    """Declares the one reduction whose first argument is not the axis."""

    def method(self: Ragged, q: Any, axis: Axis = None, **options: Any) -> Any:
        """The same as `jragged.quantile(x, q, axis, ...)`.

        Examples:
            >>> jrg.asarray([[1, 2], [3]]).quantile(0.25, axis=1).tolist()
            [1.25, 3.0]
        """

    return cast(Reduction[P], method)


def _fresh_dicts(values: Values) -> Values:
    """`values` with each dict copied, so that the caller cannot change a record's fields."""
    if type(values) is not dict:
        return values
    return {name: _fresh_dicts(values[name]) for name in sorted(values)}


class Ragged:
    """An immutable array whose rows differ in length: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    It is a pytree with no static data, so new lengths never make `jit` trace again. Build one with `asarray`,
    `from_lengths` or another of the builders.

    Examples:
        >>> x = jrg.asarray([[1, 2, 3], [], [4, 5]], capacity=8)
        >>> x.shape, x.capacity
        ((3, None), 8)
        >>> (x[x > 1] * 10).tolist()
        [[20, 30], [], [40, 50]]
    """

    __slots__ = ("__weakref__", "_known", "_offsets", "_values")
    __module__ = "jragged"
    __hash__ = None  # type: ignore[assignment]
    _known: Known
    _offsets: Array
    _values: Values

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("jragged.Ragged is not a constructor. Use jragged.asarray, from_lengths or from_offsets.")

    @property
    def values(self) -> Values:
        """The rows end to end, then spare slots: an array, a `Ragged`, or a dict of these.

        Examples:
            >>> jrg.asarray([[1, 2], [3]]).values.tolist()
            [1, 2, 3]
        """
        if isinstance(self._offsets, jax.core.Tracer):
            stack_ndim(self)  # Raises under a `jax.vmap` of what is not a stack.
        return _fresh_dicts(self._values)

    @property
    def offsets(self) -> Array:
        """Where each row starts in `values`, and where the last one ends: `int32[nrows + 1]`.

        Examples:
            >>> jrg.asarray([[1, 2], [3]]).offsets.tolist()
            [0, 2, 3]
        """
        return self._offsets

    @property
    def nrows(self) -> int:
        """The number of rows, or of a stack's rows in each member.

        Examples:
            >>> jrg.asarray([[1, 2], [3]]).nrows
            2
        """
        return self._offsets.shape[stack_ndim(self)] - 1

    @property
    def capacity(self) -> int:
        """The number of slots on the outermost ragged axis, spare ones included.

        Examples:
            >>> jrg.asarray([[1, 2], [3]], capacity=8).capacity
            8
        """
        return slot_count(self._values, stack_ndim(self))

    @property
    def lengths(self) -> Array:
        """The length of each row: `int32[nrows]`.

        Examples:
            >>> jrg.asarray([[1, 2], [3]]).lengths.tolist()
            [2, 1]
        """

    @property
    def flat_values(self) -> Values:
        """The innermost buffer, spare slots included, or a record's dict of fields.

        Examples:
            >>> jrg.asarray([[[1], [2, 3]], [[4]]]).flat_values.tolist()
            [1, 2, 3, 4]
        """
        return levels(self)[-1].values

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The size of each axis, with None for ragged ones. A record's shape ends where its fields begin.

        Examples:
            >>> jrg.asarray([jnp.ones((2, 5)), jnp.ones((3, 5))]).shape
            (2, None, 5)
        """
        chain, depth = levels(self), stack_ndim(self)
        item = getattr(chain[-1]._values, "shape", ())[depth + 1 :]
        return (*self._offsets.shape[:depth], self.nrows, *[None] * len(chain), *item)

    @property
    def ndim(self) -> int:
        """The number of axes.

        Examples:
            >>> jrg.asarray([[1, 2], [3]]).ndim
            2
        """
        return len(self.shape)

    @property
    def size(self) -> int | Array:
        """The number of elements or records, without spare slots: an int, or an array if the offsets are traced.

        Examples:
            >>> jrg.asarray([[1, 2], [3]], capacity=8).size
            3
        """

    @property
    def dtype(self) -> Any:
        """The dtype of the elements, or a dict of a record's dtypes.

        Examples:
            >>> jrg.asarray([[1.5], []]).dtype
            dtype('float32')
        """
        return jax.tree.map(lambda field: field.dtype, self.flat_values, is_leaf=is_ragged)

    @property
    def device(self) -> Device:
        """The device that holds every leaf, or a sharded stack's sharding.

        Examples:
            >>> jrg.asarray([[1]]).device == jax.devices()[0]
            True
        """
        return self._offsets.device

    @property
    def fields(self) -> tuple[str, ...]:
        """A record's field names in sorted order, and `()` for anything else.

        Examples:
            >>> jrg.asarray([[{"pt": 1.0, "eta": 0.5}]]).fields
            ('eta', 'pt')
        """
        flat = self.flat_values
        return tuple(flat) if isinstance(flat, dict) else ()

    @property
    def keys(self) -> Callable[[], tuple[str, ...]]:
        """`x.keys()` is `x.fields`, so that `dict(x)` and `**x` give a record's fields. Only records have it.

        Examples:
            >>> dict(jrg.asarray([[{"a": 1, "b": 2}], []]))["b"].tolist()
            [[2], []]
        """
        if not self.fields:
            raise AttributeError("jragged: only records have keys. Make some with jragged.zip.")
        return lambda: self.fields

    @property
    def at(self) -> Indexer:
        """Updates that return a new array: `x.at[index].set(value)`, and likewise `add`, `multiply`, `min` and `max`.

        Examples:
            >>> x = jrg.asarray([[1, 2], [3]])
            >>> x.at[:, -1].add(10).tolist()
            [[1, 12], [13]]
        """

    def tolist(self) -> list[Any]:
        """The rows as nested Python lists, with a dict for each record.

        Examples:
            >>> jrg.from_lengths(jnp.arange(3), [2, 1]).tolist()
            [[0, 1], [2]]
        """

    def astype(self, dtype: DTypeLike) -> Ragged:
        """The same rows in another dtype, which a record gives to every field.

        Examples:
            >>> jrg.asarray([[1, 2], [3]]).astype(float).tolist()
            [[1.0, 2.0], [3.0]]
        """

    def reshape(self, *shape: Any) -> Ragged:
        """The same rows with items of another shape. Give that, or the whole shape with None for the ragged axes.

        Examples:
            >>> x = jrg.asarray([jnp.ones((2, 6)), jnp.ones((3, 6))])
            >>> x.reshape(3, -1).shape, x.reshape(2, None, 3, 2).shape
            ((2, None, 3, 2), (2, None, 3, 2))
        """

    def to_device(self, device: Device) -> Ragged:
        """The same rows with every leaf committed to `device`.

        Examples:
            >>> jrg.asarray([[1]]).to_device(jax.devices()[0]).values.committed
            True
        """

    def with_values(self, values: Values) -> Ragged:
        """The same offsets over other `values` of the same capacity. Use it to differentiate by the data.

        Examples:
            >>> x = jrg.asarray([[1.0, 5.0], [3.0]])
            >>> jax.grad(lambda v: x.with_values(v).max(axis=1).sum())(x.values).tolist()
            [0.0, 1.0, 1.0]
        """

    def with_field(self, name: str, value: Ragged | ArrayLike) -> Ragged:
        """A record with one field added or replaced. A scalar, or a value for each row, is given to all its items.

        Examples:
            >>> x = jrg.asarray([[{"a": 1}], []])
            >>> x.with_field("b", x["a"] * 2).tolist()
            [[{'a': 1, 'b': 2}], []]
        """

    def with_capacity(self, capacity: Capacity) -> Ragged:
        """The same rows in a buffer of another size. A tuple gives one for each ragged axis, outermost first.

        Examples:
            >>> jrg.asarray([[1, 2], [3]]).with_capacity(16).values.shape
            (16,)
        """

    def block_until_ready(self) -> Ragged:
        """Wait until every leaf is computed, and return the array.

        Examples:
            >>> jrg.arange([2]).block_until_ready().tolist()
            [[0, 1]]
        """
        try:
            self._offsets.block_until_ready()
            self._values.block_until_ready()
        except AttributeError:  # Records, or leaves on the host.
            jax.block_until_ready(jax.tree.leaves(self))
        return self

    sum = _reduction("sum", signatures.total)
    prod = _reduction("prod", signatures.total)
    min = _reduction("min", signatures.extreme)
    max = _reduction("max", signatures.extreme)
    mean = _reduction("mean", signatures.mean)
    var = _reduction("var", signatures.spread)
    std = _reduction("std", signatures.spread)
    any = _reduction("any", signatures.plain)
    all = _reduction("all", signatures.plain)
    count_nonzero = _reduction("count_nonzero", signatures.plain)
    argmin = _reduction("argmin", signatures.position)
    argmax = _reduction("argmax", signatures.position)
    logsumexp = _reduction("logsumexp", signatures.plain)
    median = _reduction("median", signatures.median)

    quantile = _quantile(signatures.quantile)

    def cumsum(self, axis: int, *, dtype: DTypeLike | None = None, reverse: bool = False) -> Ragged:
        """The same as `jragged.cumsum(x, axis, ...)`.

        Examples:
            >>> jrg.asarray([[1, 2], [3]]).cumsum(axis=1).tolist()
            [[1, 3], [3]]
        """

    def cumprod(self, axis: int, *, dtype: DTypeLike | None = None, reverse: bool = False) -> Ragged:
        """The same as `jragged.cumprod(x, axis, ...)`.

        Examples:
            >>> jrg.asarray([[2, 2], [3]]).cumprod(axis=1).tolist()
            [[2, 4], [3]]
        """

    def sort(self, axis: int = -1, *, descending: bool = False) -> Ragged:
        """The same as `jragged.sort(x, axis, ...)`.

        Examples:
            >>> jrg.asarray([[2, 1], [3]]).sort().tolist()
            [[1, 2], [3]]
        """

    def argsort(self, axis: int = -1, *, descending: bool = False) -> Ragged:
        """The same as `jragged.argsort(x, axis, ...)`.

        Examples:
            >>> jrg.asarray([[2, 1], [3]]).argsort().tolist()
            [[1, 0], [0]]
        """

    def round(self, decimals: int = 0) -> Ragged:
        """The same as `jragged.round(x, decimals=decimals)`.

        Examples:
            >>> jrg.asarray([[1.2], [3.7]]).round().tolist()
            [[1.0], [4.0]]
        """

    def clip(self, min: Ragged | ArrayLike | None = None, max: Ragged | ArrayLike | None = None) -> Ragged:
        """The same as `jragged.clip(x, min, max)`.

        Examples:
            >>> jrg.asarray([[1, 5], [9]]).clip(2, 6).tolist()
            [[2, 5], [6]]
        """

    def ravel(self) -> Array:
        """The same as `jragged.ravel(x)`.

        Examples:
            >>> jrg.asarray([[1, 2], [3]]).ravel().tolist()
            [1, 2, 3]
        """

    __add__ = _operator()
    __radd__ = _operator()
    __sub__ = _operator()
    __rsub__ = _operator()
    __mul__ = _operator()
    __rmul__ = _operator()
    __truediv__ = _operator()
    __rtruediv__ = _operator()
    __floordiv__ = _operator()
    __rfloordiv__ = _operator()
    __mod__ = _operator()
    __rmod__ = _operator()
    __pow__ = _operator()
    __rpow__ = _operator()
    __lshift__ = _operator()
    __rlshift__ = _operator()
    __rshift__ = _operator()
    __rrshift__ = _operator()
    __and__ = _operator()
    __rand__ = _operator()
    __or__ = _operator()
    __ror__ = _operator()
    __xor__ = _operator()
    __rxor__ = _operator()
    __lt__ = _operator()
    __le__ = _operator()
    __gt__ = _operator()
    __ge__ = _operator()
    __eq__ = _operator()  # type: ignore[assignment]
    __ne__ = _operator()  # type: ignore[assignment]

    def __neg__(self) -> Ragged: ...

    def __pos__(self) -> Ragged: ...

    def __abs__(self) -> Ragged: ...

    def __invert__(self) -> Ragged: ...

    def __divmod__(self, other: Any) -> tuple[Ragged, Ragged]:
        return self // other, self % other

    def __round__(self, ndigits: int | None = None) -> Ragged: ...

    def __contains__(self, value: Any) -> bool: ...

    def __matmul__(self, other: Any) -> Ragged: ...

    @overload
    def __getitem__(self, key: str | list[str] | slice | Ragged) -> Ragged: ...  # type: ignore[overload-overlap, unused-ignore]
    @overload
    def __getitem__(self, key: ArrayLike | list[int] | list[bool] | tuple[Any, ...] | EllipsisType | None) -> Any: ...
    def __getitem__(self, key: Any) -> Any: ...

    def __getattr__(self, name: str) -> Ragged:
        if not name.startswith("_") and name not in vars(Ragged):
            fields = levels(self)[-1]._values
            if isinstance(fields, dict) and name in fields:
                return self[name]
        return object.__getattribute__(self, name)  # It raises, and a property gives its own reason.

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *filter(str.isidentifier, self.fields)]

    def _ipython_key_completions_(self) -> tuple[str, ...]:
        return self.fields

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any: ...

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any, /) -> Any: ...

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType: ...

    def __arrow_c_array__(self, requested_schema: Any = None) -> tuple[Any, Any]: ...

    def __len__(self) -> int:
        return self._offsets.shape[0] if stack_ndim(self) else max(self.nrows, 0)

    def __iter__(self) -> Iterator[Any]: ...

    def __repr__(self) -> str: ...

    def _repr_html_(self) -> str: ...

    def __reduce__(self) -> tuple[Any, ...]: ...

    def __copy__(self) -> Ragged:
        return wrap(self._values, self._offsets)

    def __deepcopy__(self, memo: dict[int, Any]) -> Ragged:
        return wrap(copy.deepcopy(self._values, memo), copy.deepcopy(self._offsets, memo))

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError("jragged: a Ragged is immutable. Use x.with_values(...), which returns a new one.")

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError("jragged: a Ragged is immutable. Use x.at[index].set(value), which returns a new one.")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "jragged: a Ragged has no dense form. Use jragged.to_padded(x) or x.tolist(), or for the items "
            "end to end, jragged.flatten(x, axis=None)."
        )

    def __bool__(self) -> NoReturn:
        raise ValueError("jragged: the truth of a Ragged is ambiguous. Use jragged.any(x) or jragged.all(x).")


# `Ragged.__setattr__` refuses every write, so `wrap` goes to the slots' own descriptors.
_set_values = Ragged.__dict__["_values"].__set__
_set_offsets = Ragged.__dict__["_offsets"].__set__
_set_known = Ragged.__dict__["_known"].__set__
_NOTHING = Known()
_VALID = Known(is_valid=True)


def wrap(values: Values, offsets: Any, known: Known = _NOTHING) -> Ragged:
    """A `Ragged` of these children, unchecked."""
    flax_state.catch_up()
    x = object.__new__(Ragged)
    _set_values(x, values)
    _set_offsets(x, offsets)
    _set_known(x, known)
    return x


# Pickles name the function that rebuilds an array, so that name must not follow this file around.
wrap.__module__ = "jragged._ragged"


def set_valid(x: Ragged) -> None:
    """Note on `x` itself that its offsets are valid."""
    _set_known(x, _VALID if x._known is _NOTHING else x._known._replace(is_valid=True))


def implement(name: str, function: Callable[..., Any]) -> None:
    """Make `function(self, ...)` the body of the method or property that `Ragged` declares as `name`."""
    declared = vars(Ragged)[name]
    if isinstance(declared, property):
        setattr(Ragged, name, property(function, doc=declared.__doc__))
        return

    @functools.wraps(declared)
    def method(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    method.__name__, method.__qualname__ = name, f"Ragged.{name}"
    setattr(Ragged, name, method)


def is_ragged(value: Any) -> bool:
    """Whether `value` is a `Ragged`; an `is_leaf` for `jax.tree`."""
    return isinstance(value, Ragged)


def stack_ndim(x: Ragged) -> int:
    """The number of stack axes."""
    depth = len(x._offsets.shape) - 1
    if depth < 0:
        raise TypeError(
            "jragged: jax.vmap, lax.scan and jax.shard_map map over a stack, but this Ragged is not one. "
            "Use jragged.vmap to map over rows, or jragged.stack to make a stack."
        )
    return depth


def slot_count(values: Values, depth: int = 0) -> int:
    """The capacity of `values`, which has `depth` stack axes."""
    while isinstance(values, dict):
        values = next(iter(values.values()))
    return values.nrows if isinstance(values, Ragged) else values.shape[depth]


def levels(x: Ragged) -> list[Ragged]:
    """`x`, and each `Ragged` directly inside it: one for each ragged axis, outermost first."""
    chain = [x]
    while isinstance(chain[-1]._values, Ragged):
        chain.append(chain[-1]._values)
    return chain


class _TangentOffsets(np.ndarray):
    """The float0 offsets of a batch of tangents, which turn invalid if they become part of a Jacobian.

    `jacfwd` and `jacrev` split each leaf of the batch, and cast the pieces to the primal's dtype. That would make int32
    zeros, which pass for empty rows. Ones pass for nothing, so the Jacobian's `values` can be read and any other use
    of it is refused. Everywhere else these offsets must stay float0, since `jvp` takes no other tangent for them.
    """

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.split:
            return np.split(np.ones(self.shape, np.int32), *args[1:], **kwargs)
        return super().__array_function__(function, types, args, kwargs)


def _is_plain_batch(offsets: Any) -> bool:
    """Whether float0 `offsets` have several axes, and a NumPy array can stand for them: it has no mesh or symbol."""
    if isinstance(offsets, jax.core.Tracer):
        is_plain = jax.typeof(offsets).sharding.mesh.empty and all(type(size) is int for size in offsets.shape)
        return is_plain and offsets.ndim > 1
    return isinstance(offsets, np.ndarray) and offsets.ndim > 1


def _refuse_floats(offsets: Array | np.ndarray) -> None:
    """Stop arithmetic on the offsets while it can still be seen.

    An optimiser adds a float to them and casts the sum back, which gives valid offsets of other rows. So they are
    refused as soon as they are floats. A summary of a leaf, such as its norm, has one entry and can move no item.
    """
    if jax.dtypes.issubdtype(offsets.dtype, np.inexact) and offsets.shape[-1:] not in ((), (1,)):
        raise TypeError(
            f"jragged: the offsets of a Ragged have been made {offsets.dtype}, which would move items between rows. "
            + DAMAGE_FIX
        )


_INT32 = np.dtype(np.int32)


def _unflatten(_: None, children: Any) -> Ragged:
    offsets, values = children
    dtype = getattr(offsets, "dtype", _INT32)
    if dtype is not _INT32 and isinstance(offsets, (Array, np.ndarray)):
        if dtype is jax.dtypes.float0 and _is_plain_batch(offsets):
            offsets = np.zeros(offsets.shape, dtype).view(_TangentOffsets)
        _refuse_floats(offsets)
    return wrap(values, offsets)


_KEYS = GetAttrKey("offsets"), GetAttrKey("values")

jax.tree_util.register_pytree_with_keys(
    Ragged,
    lambda x: (((_KEYS[0], x._offsets), (_KEYS[1], x._values)), None),
    _unflatten,
    lambda x: ((x._offsets, x._values), None),
)

# Functions that `jax.export` has serialized hold this name, so it must never change.
jax.export.register_pytree_node_serialization(
    Ragged, serialized_name="jragged.Ragged", serialize_auxdata=lambda _: b"", deserialize_auxdata=lambda _: None
)
