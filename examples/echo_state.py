"""An echo-state network: reservoir parameters tuned through the readout, which is then streamed.

Usage: python examples/echo_state.py [--small]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxridge as ridge

units, chunk, steps = (20, 400, 30) if "--small" in sys.argv else (100, 2000, 100)
rng = np.random.default_rng(0)
recurrent = jnp.asarray(np.linalg.qr(rng.normal(size=(units, units)))[0])
incoming, bias = jnp.asarray(rng.normal(size=(2, units)))
signal = rng.uniform(-1, 1, 10 * chunk)
target = np.roll(signal, 3) + np.roll(signal, 1) ** 2 + 0.05 * rng.normal(size=len(signal))
signal, target = jnp.asarray(signal).reshape(10, chunk), jnp.asarray(target).reshape(10, chunk)


def run(logs, state, inputs):
    def step(state, u):
        state = jnp.tanh(
            jnp.exp(logs["radius"]) * recurrent @ state
            + jnp.exp(logs["gain"]) * (incoming * u + bias)
        )
        return state, state

    return jax.lax.scan(step, state, inputs)


def forward_validation(logs):
    # Neighbouring states are correlated, so each block is tested on a fit to its past alone.
    states = run(logs, jnp.zeros(units), signal[0])[1]
    folds = ridge.forward_splits(chunk, 3, gap=10)
    return jnp.log(ridge.kfold(states, target[0], jnp.exp(logs["lam"]), folds=folds))


def descend(carry, _):
    loss, slope = jax.value_and_grad(forward_validation)(carry[0])
    change, optimizer_state = optimizer.update(slope, carry[1])
    return (optax.apply_updates(carry[0], change), optimizer_state), jnp.exp(loss)


logs, optimizer = dict(radius=jnp.log(0.9), gain=jnp.log(1.5), lam=jnp.log(1e-4)), optax.adam(0.1)
(logs, _), scores = jax.lax.scan(descend, (logs, optimizer.init(logs)), length=steps)
print(f"forward validation {scores[0]:.4f} -> {scores[-1]:.4f}")
print(*(f"{name} {jnp.exp(value):.3g}" for name, value in logs.items()), sep=", ")


def stream(carry, data):
    """One chunk of states is held at a time."""
    state, states = run(logs, carry[0], data[0])
    return (state, carry[1].merge(ridge.Moments.from_samples(states, data[1]))), None


(state, seen), _ = jax.lax.scan(
    stream, (jnp.zeros(units), ridge.Moments.empty(units)), (signal[:9], target[:9])
)
readout = seen.fit(jnp.exp(logs["lam"]))
error = jnp.mean(readout.residuals(run(logs, state, signal[9])[1], target[9]) ** 2)
print(f"{seen.count:.0f} rows streamed; error {error:.4f} on the last chunk, of which noise 0.0025")
assert error < scores[0] / 2
