"""The types of the reductions that `Ragged` has as methods. A test holds them to those of the functions."""

from __future__ import annotations

from typing import Any, Generic, ParamSpec, TypeAlias, overload

from jax import Array
from jax.typing import ArrayLike, DTypeLike

P = ParamSpec("P")
Axis: TypeAlias = int | tuple[int, ...] | None


class Reduction(Generic[P]):
    """A bound method. Along an axis it gives an array or a `Ragged`, by a rank that type checkers cannot see."""

    @overload
    def __call__(self) -> Array: ...  # type: ignore[overload-overlap, unused-ignore]
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


def plain(axis: Axis = None, *, keepdims: bool = ..., max_length: int | None = ..., where: Any = ...) -> None: ...


def position(axis: int | None = None, *, keepdims: bool = ..., max_length: int | None = ...) -> None: ...


def total(
    axis: Axis = None, *, dtype: DTypeLike | None = ..., initial: ArrayLike | None = ..., keepdims: bool = ...,
    max_length: int | None = ..., where: Any = ...,
) -> None: ...  # fmt: skip


def extreme(
    axis: Axis = None, *, initial: ArrayLike | None = ..., keepdims: bool = ..., max_length: int | None = ...,
    where: Any = ...,
) -> None: ...  # fmt: skip


def mean(
    axis: Axis = None, *, dtype: DTypeLike | None = ..., fill_value: ArrayLike = ..., keepdims: bool = ...,
    max_length: int | None = ..., where: Any = ...,
) -> None: ...  # fmt: skip


def spread(
    axis: Axis = None, *, ddof: float = ..., fill_value: ArrayLike = ..., keepdims: bool = ...,
    max_length: int | None = ..., where: Any = ...,
) -> None: ...  # fmt: skip


def median(
    axis: Axis = None, *, fill_value: ArrayLike = ..., keepdims: bool = ..., max_length: int | None = ...,
    where: Any = ...,
) -> None: ...  # fmt: skip


def quantile(
    q: ArrayLike, axis: Axis = None, *, method: str = ..., fill_value: ArrayLike = ..., keepdims: bool = ...,
    max_length: int | None = ..., where: Any = ...,
) -> None: ...  # fmt: skip
