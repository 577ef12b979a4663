"""Row functions against a loop over the rows: values and gradients, eagerly and under jit, with NaN spares."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from row_oracle import Case, check

pytestmark = [pytest.mark.newest_jax, pytest.mark.usefixtures("fusing")]


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


@jax.custom_vjp
def scaled_total(row, w):
    return (row @ w).sum()


scaled_total.defvjp(
    lambda row, w: (scaled_total(row, w), (row, w)),
    lambda saved, g: (g * jnp.cumsum(saved[0], 0) * saved[1][None], jnp.tanh(g * saved[0].sum(0))),
)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def centered(row, gain):
    return row - row.sum() / row.shape[0]


centered.defjvp(lambda gain, primals, tangents: (centered(*primals, gain), gain * tangents[0][::-1]))


def positions(row):
    return jnp.arange(row.shape[0])


def convolve(p, r, padding, **options):
    kernel = jnp.stack([p["w"], p["w"].T, p["w"] * p["b"]])[:, : 4 // options.get("feature_group_count", 1)]
    strides, numbers = options.pop("strides", (1,)), ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(r[None], kernel, strides, padding, dimension_numbers=numbers, **options)[0]


def rnn(p, r, start, reverse=False):
    def step(state, x):
        state = jnp.tanh(state @ p["w"] + x * start)
        return state, state / jnp.linalg.norm(x)

    return lax.scan(step, start, r, reverse=reverse)


def sampler(p, ids):
    def step(key, token):
        key, other = jax.random.split(key)
        return key, p["w"][token] * jax.random.uniform(other) / ids.shape[0]

    return step


def distances(a, b):
    return ((a[:, None] - b[None]) ** 2).sum(-1)


def heads(r):
    return r.reshape(r.shape[0], 2, 2)


def biased_attention(p, r):
    bias = p["b"][jnp.clip(positions(r)[:, None] - positions(r)[None], 0, 3)]
    return jax.nn.softmax(r @ r.T + bias) @ r


CASES = {
    # Item by item.
    "elementwise": Case(lambda p, r: jnp.where(r > 0, jnp.sin(r) * p["b"], r**2 / p["s"])),
    "zero in spares is not safe": Case(lambda p, r: p["s"] * jnp.log(jnp.cumsum(r**2)) + p["s"] / r, "v"),
    "activations": Case(lambda p, r: jax.nn.gelu(r) + jax.nn.softplus(r * p["b"]) + jax.nn.relu(r - r)),
    "two ragged and a dense": Case(lambda p, r, v, d: r * v[:, None] + d * p["b"], "mvd"),
    "transposes and reshapes": Case(lambda p, r: (r.T.reshape(2, 2, -1) * p["s"]).transpose(2, 1, 0)),
    "item axes": Case(
        lambda p, r: (jnp.sort(r, 1).cumsum(1)[:, ::-1], r.argmax(1), r[:, 1], jnp.pad(r, ((0, 0), (1, 2))))
    ),
    "stack and split": Case(
        lambda p, r: (jnp.stack(jnp.split(r, 2, axis=1), 1), *jnp.unstack(r, axis=1), jnp.tile(r, (1, 2)))
    ),
    "pytree result": Case(lambda p, r: {"a": r * 2, "b": (r.sum(), p["b"], jnp.ones_like(r) * p["s"])}),
    "length axis last": Case(lambda p, r: p["w"] @ r.T),
    "embedding": Case(lambda p, ids: (p["w"][ids].sum(0), jax.nn.one_hot(ids, 4) @ p["b"]), "i"),
    "table of a row": Case(lambda p, ids, d: (d * p["b"])[ids], "id"),
    "take along items": Case(lambda p, r, ids: jnp.take_along_axis(jax.nn.log_softmax(r), ids[:, None], 1), "mi"),
    # Transformations inside.
    "inner vmap": Case(lambda p, r: jax.vmap(lambda item: jnp.outer(item, p["w"] @ item))(r)),
    "inner grad": Case(
        lambda p, r: jax.grad(lambda w, r: jnp.tanh(r[1:] @ w).sum() + r[-1] @ r.max(0), (0, 1))(p["w"], r), least=1
    ),
    "jit and remat": Case(lambda p, r: jax.checkpoint(jax.jit(lambda r: jnp.sin(r @ p["w"]) * r.sum(0)))(r)),
    "custom_jvp": Case(lambda p, r: centered(r * p["s"], 3.0), "v"),
    "custom_vjp": Case(lambda p, r: clip_gradient(r * p["b"]) + scaled_total(r, p["b"])),
    "solve": Case(lambda p, r: jnp.linalg.solve(r.T @ r + jnp.eye(4), p["b"])),
    # Along the length.
    "sums": Case(lambda p, r: (r.sum(0), (r * p["b"]).sum(), r.prod(0), (r > 0).sum(), (r > 1).any(0), (r < 1).all())),
    "extremes": Case(lambda p, r: ((r * p["b"]).max(0), r.min(), r.argmax(0), r.argmin()), least=1),
    "ties": Case(lambda p, r: (r - lax.stop_gradient(r) + (r > 0)).max(), least=1),
    "moments": Case(lambda p, r: (r.mean(0) * p["b"], r.var(0), r.std(ddof=1), jnp.cov(r.T)), least=2),
    "standardise": Case(lambda p, r: (r - r.mean()) / r.std() * p["b"]),
    "softmax": Case(lambda p, r: (jax.nn.softmax(r * p["b"], axis=0), jax.nn.log_softmax(r[:, 0])), vanishes=True),
    "masked softmax": Case(lambda p, r: jax.nn.softmax(r * p["s"], where=positions(r) % 2 == 0), "v", vanishes=True),
    "nearly softmax": Case(lambda p, r: jnp.exp(r - r.max()) / jnp.exp(r - r.min()).sum(), "v", vanishes=True),
    "logsumexp": Case(lambda p, r: jax.nn.logsumexp(r * p["b"], axis=0), least=1),
    "cumulative": Case(lambda p, r: (r.cumsum(0) * p["b"], r.cumprod(0), lax.cummax(r), lax.cummin(r, reverse=True))),
    "cumlogsumexp": Case(lambda p, r: lax.cumlogsumexp(r * p["s"]), "v"),
    "sort": Case(lambda p, r: (jnp.sort(r * p["b"], 0), jnp.argsort(r, 0), jnp.sort(r[:, 0], descending=True))),
    "sort by two keys": Case(lambda p, r, ids: lax.sort((ids // 2, r, r * p["s"]), num_keys=2), "vi"),
    "reorder": Case(lambda p, r: r[jnp.argsort(r @ p["b"])], vanishes=True),
    "quantiles": Case(lambda p, r: (jnp.median(r * p["b"], 0), jnp.quantile(r, jnp.array([0.2, 0.9]))), least=1),
    "top_k": Case(lambda p, r: lax.top_k(r.T * p["s"], 2), least=2),
    "cut and joined": Case(
        lambda p, r: [
            jnp.concatenate([f(r[r.shape[0] // 3 :]), r[: r.shape[0] // 3]]) for f in (lambda x: x, lax.stop_gradient)
        ],
        vanishes=True,
    ),
    "flip and roll": Case(lambda p, r: (jnp.flip(r), r[::-1] * p["b"], jnp.roll(r, 2, 0)), vanishes=True),
    "diff": Case(lambda p, r: (jnp.diff(r * p["s"]), jnp.diff(r, prepend=0.0)), "v"),
    "second diff": Case(lambda p, r: jnp.diff(r * p["s"], 2), "v", least=3),
    "positions": Case(lambda p, r: r * positions(r) * p["s"] / r.shape[0], "v"),
    "single items": Case(
        lambda p, r: (r[-1] * p["b"], r[0, 1], r[r[:, 0].argmax()], r[:1], r[r.shape[0] // 2]), least=1
    ),
    "slices": Case(lambda p, r: (r[:3] * p["b"], r[2:], r[-2:, 1:], r[::2], r[1:-1])),
    "index arrays": Case(lambda p, r, ids: (r[ids % r.shape[0]], r[jnp.array([0, -1])], r[positions(r), ids]), "mi", 1),
    "index modes": Case(lambda p, r, ids: (jnp.take(r, ids, fill_value=3), jnp.take(r, ids, mode="clip")), "vi", 1),
    "dynamic slice": Case(lambda p, r: lax.dynamic_slice(r, (r[:, 0].argmax() + 2, 1), (2, 2)), least=2),
    "updates": Case(
        lambda p, r: (r.at[0].set(p["b"]), r.at[1:].add(r[:-1]), r.at[:, 0].max(0.1), r.at[9].set(1)), least=1
    ),
    "histogram": Case(lambda p, r, ids: jax.ops.segment_sum(r * p["b"], ids, 3), "mi"),
    "concatenate": Case(lambda p, r, o, d: jnp.concatenate([p["b"][None], r, o, jnp.stack([d, -d])]), "mod"),
    "shift": Case(lambda p, r: jnp.concatenate([p["b"][None], r[:-1]]) - r),
    "pad": Case(lambda p, r: (jnp.pad(r, (2, 1)), lax.pad(r, p["s"], [(0, 1, 1)])), "v"),
    "pad to a fixed size": Case(lambda p, r: jnp.pad(r[:3], (0, 3 - r[:3].shape[0])), "v", least=1),
    "flatten and repeat": Case(lambda p, r: (r.ravel(), r.T.ravel(), jnp.repeat(r, 2, 0), jnp.tile(r, (2, 1)))),
    "convolution": Case(lambda p, r: convolve(p, r, "SAME"), least=1),
    "strided convolution": Case(lambda p, r: convolve(p, r, "SAME", strides=(2,)), least=1),
    "causal convolution": Case(lambda p, r: convolve(p, r, [(4, 0)], rhs_dilation=(2,), feature_group_count=4)),
    "valid convolution": Case(lambda p, r: convolve(p, r, "VALID"), least=3),
    "pooling": Case(lambda p, r: lax.reduce_window(r * p["b"], -jnp.inf, lax.max, (3, 1), (2, 1), "SAME"), least=1),
    # Random draws.
    "dropout": Case(lambda p, r, key: r * p["b"] * jax.random.bernoulli(key, 0.5, r.shape), "mk"),
    "noise": Case(
        lambda p, r, key: (jax.random.normal(key, r.T.shape).T, jax.random.uniform(jax.random.key(1), r.shape)), "mk"
    ),
    "a key an item": Case(lambda p, r, key: r * jax.vmap(jax.random.uniform)(jax.random.split(key, r.shape[0])), "vk"),
    "categorical": Case(lambda p, r, key: r[jax.random.categorical(key, r)], "vk", least=1),
    # Products.
    "shared weights": Case(lambda p, r: jnp.tanh(r @ p["w"] + p["b"]) @ p["b"]),
    "a matrix a row": Case(lambda p, r, d: (r @ jnp.outer(d, p["b"]), r @ d, heads(r) @ d[:2]), "md"),
    "attention pooling": Case(lambda p, r: jax.nn.softmax(r @ p["b"]) @ r, least=1),
    "gram": Case(
        lambda p, r, v: (r.T @ (r @ p["w"]), v @ v, jnp.einsum("nhd,nhe->hed", heads(r), heads(r)), jnp.vdot(r, r)),
        "mv",
    ),
    # Control flow.
    "scan": Case(lambda p, r, d: rnn(p, r, d), "md"),
    "reverse scan": Case(lambda p, r: rnn(p, r, p["b"], reverse=True)),
    "scan with a key and a table": Case(lambda p, ids, key: lax.scan(sampler(p, ids), key, ids)[1], "ik"),
    "scan over layers": Case(lambda p, r: lax.scan(lambda h, w: (jnp.tanh(h * w) + h.sum(0), h.sum()), r, p["w"])),
    "cond": Case(
        lambda p, r: lax.cond(r.sum() > 0, lambda: jnp.log(r.sum()) * p["s"] * r / r[0], lambda: r * p["s"]),
        "v",
        vanishes=True,
    ),
    "while": Case(lambda p, r: lax.fori_loop(0, r.shape[0], lambda i, total: 2 * total + r[i], 0), "i", least=1),
    # Two length axes.
    "pair distances": Case(lambda p, r: distances(r * p["b"], r), needs_bound=True),
    "pair energy": Case(lambda p, r: jnp.triu(p["s"] / (distances(r, r) + 1), 1).sum()),
    "nearest neighbour": Case(lambda p, r, o: (distances(r * p["b"], o).min(1), distances(r, o).argmin(0)), "mo", 1),
    "rank": Case(lambda p, r: ((r[:, None] > r).sum(1), (r[:, None] > r).any(0), (r[:, None] > r).argmax(1)), "v", 1),
    "message passing": Case(lambda p, r, d: (jax.nn.relu((r[:, None] - r) @ p["w"]) * d).sum(1), "md"),
    "pair items": Case(lambda p, r: (jnp.diagonal(r @ p["w"] @ r.T), (r @ r.T)[0]), least=1),
    "self-attention": Case(lambda p, r: jax.nn.softmax(r @ p["w"] @ r.T * p["s"] / 2) @ r, vanishes=True),
    "cross-attention": Case(lambda p, r, o: jax.nn.softmax(r @ p["w"] @ o.T) @ o, "mo", least=1),
    "causal attention": Case(
        lambda p, r: jax.nn.dot_product_attention(heads(r @ p["w"]), heads(r)[:, :1], heads(r)[:, 1:], is_causal=True),
        vanishes=True,
    ),
    "softmax over the queries": Case(lambda p, r: jax.nn.softmax(r @ p["w"] @ r.T, axis=0) @ r, vanishes=True),
    "biased attention": Case(biased_attention, vanishes=True),
}


# An eager call compiles the same program once more, so only a case of each kind is run both ways.
EAGER = {"pytree result", "custom_vjp", "sums", "slices", "concatenate", "dropout", "pair distances", "cross-attention"}


@pytest.mark.parametrize("name", CASES)
def test_matches_a_loop(name):
    check(CASES[name], eager=name in EAGER)
