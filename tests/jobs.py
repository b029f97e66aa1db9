"""Ordinary jobs on which a learned step size can go wrong. Each returns an error.

A job takes `make(steps) -> optimizer` and a `Draw`, whose seed and loss scale may be traced. Its
further arguments are sizes.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from sklearn import datasets

import optax_kt
from tests.problems.training import step, unroll

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Draw(NamedTuple):
    seed: int = 0
    scale: float = 1.0

    def key(self, stream, index):
        return jax.random.fold_in(jax.random.key(1000 * self.seed + stream), index)

    def normal(self, stream, index, *shape):
        with jax.ensure_compile_time_eval():  # A draw left in the program is slow to compile.
            return jax.random.normal(self.key(stream, index), shape)

    def network(self, widths, stream=100):
        return [
            {"kernel": self.normal(stream, i, m, n) / m**0.5, "bias": jnp.zeros(n)}
            for i, (m, n) in enumerate(itertools.pairwise(widths))
        ]

    def fit(self, opt, loss, start, steps, watch=lambda weights, params, time: None):
        """The last `eval_params`, and what `watch` saw after each step."""

        def gradient(params, time):
            return jax.grad(lambda params: self.scale * loss(params, time))(params)

        def watch_weights(params, state, time):
            return watch(optax_kt.eval_params(state, params), params, time)

        params, state, seen = unroll(opt, gradient, start, steps, watch_weights)
        return optax_kt.eval_params(state, params), seen


def predict(network, x, between=jax.nn.relu):
    for depth, layer in enumerate(network):
        x = (between(x) if depth else x) @ layer["kernel"] + layer["bias"]
    return x


def teach(draw, x):
    return predict(draw.network([8, 16, 3], stream=105), x, jnp.tanh)


def imitation(draw, network, time, batch=32, noise=0.1):
    x = draw.normal(0, time, batch, 8)
    target = teach(draw, x) + noise * draw.normal(1, time, batch, 3)
    return optax.squared_error(predict(network, x), target).mean()


def student_error(opt, draw, width):
    start = draw.network([8, width, 3])
    network, _ = draw.fit(opt, lambda *args: imitation(draw, *args), start, 5000)
    return imitation(draw, network, 1, batch=512, noise=0)


def freeze_behind(make, draw, width=32):
    return student_error(optax.chain(make(5000), optax.freeze([True, False])), draw, width)


def schedule_behind(make, draw, width=32):
    schedule = optax.scale_by_schedule(optax.warmup_cosine_decay_schedule(0, 1, 500, 5000))
    return student_error(optax.chain(make(5000), schedule), draw, width)


def clamp_behind(make, draw, shape=None):
    target = jnp.array([-1.0, 2, 3]) if shape is None else 2 * draw.normal(2, 0, *shape)

    def loss(x, time):
        return jnp.sum((x - target + 0.1 * draw.normal(0, time, *x.shape)) ** 2)

    opt = optax.chain(make(5000), optax.keep_params_nonnegative())
    return abs(draw.fit(opt, loss, jnp.ones_like(target), 5000)[0] - jax.nn.relu(target)).max()


def entries_frozen_behind(make, draw, features=6, outputs=3):
    """The distance to the least-squares solution for the free entries, on correlated features."""
    x = draw.normal(2, 0, 200, features) + draw.normal(2, 1, 200, 1)
    y, free = draw.normal(2, 2, 200, outputs), draw.normal(2, 3, features, outputs) > 0
    start = draw.normal(2, 4, features, outputs)
    hold = optax.stateless(lambda updates, _: jnp.where(free, updates, 0))
    fitted, _ = draw.fit(
        optax.chain(make(2000), hold), lambda w, _: jnp.mean((x @ w - y) ** 2), start, 2000
    )

    def solve(y, free, start):
        return jnp.where(free, jnp.linalg.lstsq(x * free, y - x @ (start * ~free))[0], start)

    return abs(fitted - jax.vmap(solve, 1, 1)(y, free, start)).max()


def frozen_mid_run(make, draw, width=32, when=1000):
    """How far entries move later than 200 steps after their gradients have stopped."""
    frozen = jax.random.bernoulli(draw.key(0, 4), 0.5, (8, width))

    def loss(network, time):
        first, last = network
        kernel = jnp.where(
            frozen & (time >= when), jax.lax.stop_gradient(first["kernel"]), first["kernel"]
        )
        return imitation(draw, [first | {"kernel": kernel}, last], time)

    start = draw.network([8, width, 3])
    _, kernels = draw.fit(make(5000), loss, start, 5000, lambda network, *_: network[0]["kernel"])
    return abs(frozen * (kernels[-1] - kernels[when + 199])).max()


def thawed_mid_run(make, draw, width=32, when=2000):
    """The worst loss after a trained layer thaws, over the worst in the 100 steps before."""
    body, head = teacher = draw.network([8, width, 3])
    held_out = draw.normal(2, 0, 256, 8)

    def error(network, x):
        return jnp.mean((predict(network, x) - predict(teacher, x) - 0.1 * jnp.sin(x[:, :3])) ** 2)

    def loss(network, time):
        first = jax.tree.map(
            lambda leaf: jnp.where(time < when, jax.lax.stop_gradient(leaf), leaf), network[0]
        )
        return error([first, network[1]], draw.normal(0, time, 32, 8))

    start = [body, optax.tree.zeros_like(head)]
    _, errors = draw.fit(make(5000), loss, start, 5000, lambda w, *_: error(w, held_out))
    return errors[when:].max() / errors[when - 100 : when].max()


def more_features_than_rows(make, draw, rows=20, features=50):
    """The error on new rows. What the training rows leave open makes it 0.6 to 1 at best."""
    x = draw.normal(0, 2, 1000 + rows, features)
    y = x @ draw.normal(0, 3, features) / int(features**0.5)

    def loss(w, time):
        batch = jax.random.randint(draw.key(0, time), (4,), 0, rows)
        return jnp.mean((x[batch] @ w - y[batch] + 0.3 * draw.normal(1, time, 4)) ** 2)

    fitted, _ = draw.fit(make(10_000), loss, jnp.zeros(features), 10_000)
    return jnp.mean((x[rows:] @ fitted - y[rows:]) ** 2)


def collinear_columns(make, draw, rank=5, features=12):
    """The length of the solution over the least that fits."""
    mixing, truth = draw.normal(2, 0, rank, features), draw.normal(2, 1, rank)

    def loss(w, time):
        factors = draw.normal(0, time, 8, rank)
        return jnp.mean(
            (factors @ mixing @ w - factors @ truth + 0.3 * draw.normal(1, time, 8)) ** 2
        )

    fitted, _ = draw.fit(make(10_000), loss, jnp.zeros(features), 10_000)
    return jnp.linalg.norm(fitted) / jnp.linalg.norm(jnp.linalg.lstsq(mixing, truth)[0])


def bias_before_batch_norm(make, draw, width=64, depth=3):
    """The largest of the biases whose gradient is only rounding error."""
    x, y = map(jnp.asarray, datasets.load_digits(return_X_y=True))

    def loss(network, time):
        batch = jax.random.randint(draw.key(0, time), (32,), 0, len(y))
        logits = predict(network, x[batch] / 16, lambda h: jax.nn.relu(jax.nn.standardize(h, 0)))
        return cross_entropy(logits, y[batch]).mean()

    network, _ = draw.fit(make(3000), loss, draw.network([64, *[width] * depth, 10]), 3000)
    return abs(jnp.stack([layer["bias"] for layer in network[:-1]])).max()


def worst_after_fit(losses):
    """The highest loss after it first fell under 1e-3; the highest of all, if it never did."""
    return jnp.where(jnp.arange(len(losses)) >= jnp.argmax(losses < 1e-3), losses, 0).max()


def relapse_after_fit(make, draw, rows=256, width=16, steps=5000):
    x = draw.normal(0, 1, 1000 + rows, 8)[:rows]
    labels = teach(draw, x).argmax(-1)

    def loss(network, *_):
        return cross_entropy(predict(network, x), labels).mean()

    return worst_after_fit(draw.fit(make(steps), loss, draw.network([8, width, 3]), steps, loss)[1])


def separable_rows(make, draw, rows=100, features=20):
    """A logistic regression that can fit its rows exactly."""
    x = draw.normal(2, 0, rows, features) * jnp.exp(draw.normal(2, 1, features))
    labels = x @ draw.normal(2, 2, features) > 0

    def loss(p, *_):
        return optax.sigmoid_binary_cross_entropy(x @ p["w"] + p["b"], labels).mean()

    start = {"w": jnp.zeros(features), "b": jnp.zeros(())}
    return worst_after_fit(draw.fit(make(5000), loss, start, 5000, loss)[1])


def linear_policy(make, draw, actions=4, rollouts=200, unit=1.0):
    """The error rate of PPO at naming the largest number. Larger weights always look better."""
    opt = optax.chain(optax.clip_by_global_norm(0.5 * draw.scale), make(8 * rollouts))

    def loss(params, old, seen, action, reward):
        new_loss, old_loss = (cross_entropy(seen @ p["actor"], action) for p in (params, old))
        ratio, advantage = jnp.exp(old_loss - new_loss), reward - old["critic"]
        gain = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
        return draw.scale * jnp.mean((params["critic"] - reward) ** 2 / 2 - gain)

    def rollout(carry, time):
        old, seen = carry[0], unit * draw.normal(0, time, 4, 64, actions)
        action = jax.random.categorical(draw.key(1, time), seen @ old["actor"])
        reward = 1.0 * (action == seen.argmax(-1))

        def learn(number, carry):
            minibatch = (part[number % 4] for part in (seen, action, reward))
            return step(opt, *carry, jax.grad(loss)(carry[0], old, *minibatch))

        return jax.lax.fori_loop(0, 8, learn, carry), reward.mean()

    start = {"actor": jnp.zeros((actions, actions)), "critic": jnp.zeros(())}
    return 1 - jax.lax.scan(rollout, (start, opt.init(start)), jnp.arange(rollouts))[1][-5:].mean()


def undefined_region(make, draw, spread=0.1, start=(2.0, 1.0)):
    """A Gaussian's mean and variance. A negative variance makes one entry of the gradient NaN."""
    data = 3 + spread * draw.normal(0, 0, 200)

    def loss(moments, _):
        mean, variance = moments
        return jnp.mean((data - mean) ** 2) / (2 * variance) + jnp.log(jnp.sqrt(variance))

    fitted, _ = draw.fit(make(2000), loss, jnp.array(start), 2000)
    return abs(fitted / jnp.array([data.mean(), data.var()]) - 1).max()


def bad_batches(make, draw, share=0.1, burst=50):
    """The student's error when some batches, and a run of them in the middle, give NaN."""

    def loss(network, time):
        is_bad = jax.random.bernoulli(draw.key(3, time), share) | (abs(time - 2500) < burst / 2)
        return imitation(draw, network, time) * jnp.where(is_bad, jnp.nan, 1)

    network, _ = draw.fit(make(5000), loss, draw.network([8, 32, 3]), 5000)
    return imitation(draw, network, 1, batch=512, noise=0)


def variational_on_raw_features(make, draw):
    """The worst negative ELBO of four starts, for a logistic regression with a normal guide."""
    x, y = datasets.load_breast_cancer(return_X_y=True)

    def loss(guide, time):
        mean = jnp.append(guide["w"], guide["b"])
        spread = jax.nn.softplus(jnp.append(guide["w_scale"], guide["b_scale"]))
        sample = mean + spread * draw.normal(0, time, 11)
        divergence = jnp.sum((mean**2 + spread**2) / 200 - jnp.log(spread / 10) - 0.5)
        logits = x[:, :10] @ sample[:10] + sample[10]
        return optax.sigmoid_binary_cross_entropy(logits, y).sum() + divergence

    def from_start(number):
        mean = jax.random.uniform(jax.random.key(number), (11,), minval=-2, maxval=2)
        spread = jnp.full(11, -2.25)
        start = {"w": mean[:10], "b": mean[10], "w_scale": spread[:10], "b_scale": spread[10]}
        guide, _ = draw.fit(make(5000), loss, start, 5000)
        return jax.vmap(loss, (None, 0))(guide, jnp.arange(2000)).mean()

    return jax.lax.map(from_start, 4 * draw.seed + jnp.arange(4)).max()


def gaussian_process_in_100_steps(make, draw, rows=80):
    """The negative log likelihood above that of a long run of Adam."""
    x, y = datasets.load_diabetes(return_X_y=True)
    x, y = (x / x.std(0))[:rows], (y[:rows] - y.mean()) / y.std()
    distances = jnp.array((x[:, None] - x) ** 2)

    def loss(p, _=None):
        signal = jnp.exp(2 * p["height"] - distances @ jnp.exp(-2 * p["lengths"]) / 2)
        root = jnp.linalg.cholesky(signal + (jnp.exp(2 * p["noise"]) + 1e-6) * jnp.eye(rows))
        residual = jax.scipy.linalg.solve_triangular(root, y - p["mean"], lower=True)
        prior = jnp.sum((p["lengths"] - 1) ** 2) / 8
        return residual @ residual / 2 + jnp.log(jnp.diag(root)).sum() + prior

    start = dict.fromkeys(["height", "noise", "mean"], jnp.zeros(()))
    start["lengths"] = 0.3 * draw.normal(0, 0, 10)
    adam = optax.adam(optax.warmup_cosine_decay_schedule(0, 0.1, 75, 1500))
    best, _ = draw._replace(scale=1.0).fit(adam, loss, start, 1500)
    return loss(draw.fit(make(100), loss, start, 100)[0]) - loss(best)


def bfloat16_long_run(make, draw):
    target = 1 + 0.02 * draw.normal(0, 9, 64)

    def loss(x, time):
        return jnp.sum((x.astype(float) - target + 0.01 * draw.normal(0, time, 64)) ** 2) / 2

    fitted, _ = draw.fit(make(500_000), loss, jnp.ones(64, jnp.bfloat16), 500_000)
    return abs(fitted.astype(float) - target).max()


def leaves_of_unlike_scale(make, draw, shapes=((3,), (3,))):
    def loss(p, _):
        return (1e12 * jnp.sum((p["a"] - 1) ** 2) + jnp.sum((p["b"] - 5) ** 2)) / 2

    start = dict(zip("ab", map(jnp.zeros, shapes), strict=True))
    return abs(draw.fit(make(2000), loss, start, 2000)[0]["b"] - 5).max()


def wandering_target(make, draw, features=10, batch=1, pace=0.01):
    """The error of `eval_params` over that of `params`, in the second half of the run."""
    targets = 1 + jnp.cumsum(pace * draw.normal(2, 0, 5000, features), 0)

    def loss(w, time):
        misses = draw.normal(0, time, batch, features) @ (w - targets[time])
        return jnp.sum((misses + 0.3 * draw.normal(1, time, batch)) ** 2)

    def errors(weights, params, time):
        return jnp.sum((jnp.stack([weights, params]) - targets[time]) ** 2, 1)

    averaged, raw = draw.fit(make(5000), loss, jnp.zeros(features), 5000, errors)[1][2500:].mean(0)
    return averaged / raw


def loss_scale_falls(make, draw, factor=1e-3, when=200):
    """The student's error when the loss is scaled down mid-run."""

    def loss(network, time):
        return imitation(draw, network, time) * jnp.where(time > when, factor, 1)

    network, _ = draw.fit(make(5000), loss, draw.network([8, 32, 3]), 5000)
    return imitation(draw, network, 1, batch=512, noise=0)


def far_targets(make, draw, size=1000.0, start=1.0):
    """The student's relative error when its first weights are far too small for the targets."""

    def loss(network, time, **options):
        *body, head = network
        return imitation(draw, [*body, optax.tree.scale(1 / size, head)], time, **options)

    first = optax.tree.scale(start, draw.network([8, 32, 3]))
    return loss(draw.fit(make(5000), loss, first, 5000)[0], 1, batch=512, noise=0)
