"""Learn features and λ together, through a ridge head that is refitted in every episode.

Each episode is a sine wave of its own phase and height, seen at ten points.
Usage: python examples/ridge_head.py [--small]
"""

import sys

import jax
import jax.numpy as jnp
import optax

import jaxridge as ridge

steps = 150 if "--small" in sys.argv else 2000
keys = jax.random.split(jax.random.key(0), 3)
parameters = dict(
    slope=jax.random.normal(keys[0], (1, 32)),
    offset=jax.random.normal(keys[1], (1, 32)),
    mixing=jax.random.normal(keys[2], (32, 32)) / 6,
    log_lam=jnp.zeros(()),
)


def episode_loss(parameters, key):
    x_key, wave_key = jax.random.split(key)
    x = jax.random.uniform(x_key, (30, 1), minval=-4, maxval=4)
    y = jnp.concatenate([jnp.sin(x), jnp.cos(x)], 1) @ jax.random.normal(wave_key, (2,))
    # Units die along the way. The gradient stays right.
    features = jax.nn.relu(
        jax.nn.relu(x @ parameters["slope"] + parameters["offset"]) @ parameters["mixing"]
    )
    head = ridge.fit(features[:10], y[:10], jnp.exp(parameters["log_lam"]))
    return jnp.mean((head.predict(features[10:]) - y[10:]) ** 2)


def batch_loss(parameters, key):
    return jax.vmap(episode_loss, (None, 0))(parameters, jax.random.split(key, 32)).mean()


def step(state, key):
    loss, slope = jax.value_and_grad(batch_loss)(state[0], key)
    change, optimizer_state = optimizer.update(slope, state[1])
    return (optax.apply_updates(state[0], change), optimizer_state), loss


optimizer = optax.adam(0.02)
(parameters, _), losses = jax.lax.scan(
    step, (parameters, optimizer.init(parameters)), jax.random.split(jax.random.key(1), steps)
)
print(f"held-out error {losses[:5].mean():.3f} -> {losses[-20:].mean():.3f}")
print(f"λ 1 -> {jnp.exp(parameters['log_lam']):.3g}")
assert losses[-20:].mean() < losses[:5].mean() / 2
