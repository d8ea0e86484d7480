"""Advantage actor-critic on TensorFlow, with one optimizer for the actor and another for the critic.

The task is to balance a pole on a cart (Barto, Sutton and Anderson, 1983), in many copies at once.
"""

import keras
import numpy as np
import tensorflow as tf

import keras_optx as ox

CARTS, HORIZON, UPDATES, DISCOUNT, LONGEST_EPISODE = 32, 16, 300, 0.98, 200
random = np.random.default_rng(0)
keras.utils.set_random_seed(0)


def new_states():
    return random.uniform(-0.05, 0.05, (CARTS, 4)).astype("float32")


def push(states, actions):
    """The states 20 ms later, and whether each pole has fallen or each cart left the track."""
    _, speed, angle, spin = states.T
    shove = (20 * actions - 10 + 0.05 * spin**2 * np.sin(angle)) / 1.1
    turning = (9.8 * np.sin(angle) - np.cos(angle) * shove) / (0.5 * (4 / 3 - np.cos(angle) ** 2 / 11))
    change = np.stack([speed, shove - 0.05 * turning * np.cos(angle) / 1.1, spin, turning], axis=1)
    states = (states + 0.02 * change).astype("float32")
    return states, (abs(states[:, 0]) > 2.4) | (abs(states[:, 2]) > 0.21)


def network(outputs):
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(64, "tanh"), keras.layers.Dense(outputs)])


actor, critic = network(2), network(1)
actor_optimizer = ox.compat.ding.Adam(lr=5e-3, grad_clip_type="clip_norm", clip_value=0.5)
critic_optimizer = ox.RMSprop(1e-2, guards=[ox.guards.SkipNonFinite(), ox.guards.ClipMomentNorm(after=20)])
chance_of_right = tf.function(lambda states: tf.nn.softmax(actor(states))[:, 1])
value = tf.function(lambda states: critic(states)[:, 0])


@tf.function
def learn(states, actions, returns):
    advantages = returns - value(states)

    def actor_loss():
        return tf.reduce_mean(advantages * tf.nn.sparse_softmax_cross_entropy_with_logits(actions, actor(states)))

    # Each optimizer finds the variables that its own loss uses.
    actor_optimizer.minimize(actor_loss)
    critic_optimizer.minimize(lambda: tf.reduce_mean((critic(states)[:, 0] - returns) ** 2))


states, ages, lengths = new_states(), np.zeros(CARTS), []
for update in range(1, UPDATES + 1):
    rollout = []
    for _ in range(HORIZON):
        actions = (random.random(CARTS) < chance_of_right(states).numpy()).astype("int32")
        following, fallen = push(states, actions)
        rollout.append((states, actions, fallen))
        ages += 1
        ended = fallen | (ages == LONGEST_EPISODE)
        lengths += list(ages[ended])
        states, ages = np.where(ended[:, None], new_states(), following), ages * ~ended
    returns = [value(states).numpy()]
    for _, _, fallen in reversed(rollout):
        returns.insert(0, np.where(fallen, -1, DISCOUNT * returns[0]))
    visited, taken, _ = map(np.concatenate, zip(*rollout, strict=True))
    learn(visited, taken, np.concatenate(returns[:-1]))
    if update % 50 == 0:
        print(f"Update {update}: actor {actor_optimizer.stats()}, mean episode length: {np.mean(lengths[-50:]):.1f}")
