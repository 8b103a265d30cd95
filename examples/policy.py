"""Trains a recurrent policy with REINFORCE, for several seeds at once.

Each episode shows a cue at its first step only. After a corridor of random length, the agent is
rewarded for opening the door that matches the cue, and the next episode begins.
"""

import argparse
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import training
from flax import nnx

import jaxlstm

CELLS = {"lstm": jaxlstm.nnx.LSTM, "gru": jaxlstm.nnx.GRU}
DOORS = 4
DISCOUNT = 0.5
ENTROPY_BONUS = 0.05
EVALUATION_ROLLOUTS = 8  # the evaluation is as long as this many rollouts


class Corridors(NamedTuple):
    """A batch of environments. Each field is [B]."""

    cue: jax.Array
    remaining: jax.Array  # steps before the doors
    is_first: jax.Array

    @staticmethod
    def begin(key: jax.Array, args: argparse.Namespace) -> "Corridors":
        cue_key, length_key = jax.random.split(key)
        cue = jax.random.randint(cue_key, (args.batch,), 0, DOORS)
        remaining = jax.random.randint(length_key, (args.batch,), 1, args.corridor + 1)
        return Corridors(cue, remaining, jnp.ones(args.batch, bool))

    def observe(self) -> jax.Array:
        """[B, DOORS + 1]: the cue at the first step, a signal at the doors, and else zeros."""
        signal = jnp.where(self.is_first, self.cue, jnp.where(self.remaining == 0, DOORS, -1))
        return jax.nn.one_hot(signal, DOORS + 1)

    def advance(self, action: jax.Array, fresh: "Corridors") -> tuple["Corridors", jax.Array]:
        """The next state, which is `fresh` where the episode ends, and the reward."""
        ends = self.remaining == 0
        moved = Corridors(self.cue, self.remaining - 1, ends)
        following = jax.tree.map(lambda new, old: jnp.where(ends, new, old), fresh, moved)
        return following, (ends & (action == self.cue)).astype(float)


class Rollout(NamedTuple):
    """Time-major: each field is [T, B, ...]."""

    observations: jax.Array
    resets: jax.Array  # where an episode begins
    actions: jax.Array
    rewards: jax.Array
    ends: jax.Array

    def success(self) -> jax.Array:
        return self.rewards.sum() / jnp.maximum(self.ends.sum(), 1)

    def returns(self) -> jax.Array:
        """Each step's discounted rewards, to the end of its episode or of the rollout."""

        def back(later: jax.Array, step: tuple) -> tuple:
            total = step[0] + jnp.where(step[1], 0, DISCOUNT * later)
            return total, total

        zero = jnp.zeros_like(self.rewards[0])
        return jax.lax.scan(back, zero, (self.rewards, self.ends), reverse=True)[1]


class Policy(nnx.Module):
    def __init__(self, args: argparse.Namespace, rngs: nnx.Rngs) -> None:
        self.rnn = CELLS[args.cell](
            DOORS + 1, args.hidden, time_major=True, implementation=args.implementation, rngs=rngs
        )
        self.output = nnx.Linear(args.hidden, DOORS, rngs=rngs)

    def act(self, start: tuple, keys: jax.Array, args: argparse.Namespace) -> tuple[Any, Rollout]:
        """Takes a step for each key, one at a time, from a carry and environments."""

        def step(state: tuple, key: jax.Array) -> tuple:
            carry, corridors = state
            action_key, episode_key = jax.random.split(key)
            observation, reset = corridors.observe(), corridors.is_first
            carry, y = self.rnn.step(carry, observation, reset=reset)
            action = jax.random.categorical(action_key, self.output(y))
            corridors, reward = corridors.advance(action, Corridors.begin(episode_key, args))
            ends = corridors.is_first
            return (carry, corridors), Rollout(observation, reset, action, reward, ends)

        return jax.lax.scan(step, start, keys)

    def replay(self, carry: Any, rollout: Rollout) -> jax.Array:
        """The logits that `act` drew from, in one call of the recurrent layer."""
        return self.output(self.rnn(rollout.observations, carry, reset=rollout.resets))

    def loss(self, carry: Any, rollout: Rollout) -> jax.Array:
        logits, returns = self.replay(carry, rollout), rollout.returns()
        surprise = jaxlstm.cross_entropy(logits, rollout.actions)
        entropy = -(jaxlstm.softmax(logits) * jaxlstm.log_softmax(logits)).sum(-1)
        return ((returns - returns.mean()) * surprise - ENTROPY_BONUS * entropy).mean()


def main(argv: list[str] | None = None) -> None:
    sizes = {"seeds": 4, "hidden": 32, "batch": 32, "rollout": 16, "corridor": 6}
    parser = training.make_parser("policy", __doc__, steps=400, learning_rate=1e-2, **sizes)
    parser.add_argument("--cell", choices=CELLS, default="lstm")
    args = parser.parse_args(argv)
    template = Policy(args, nnx.Rngs(0))
    resets = jnp.zeros((args.batch, args.rollout), bool)
    training.print_implementation(
        template.rnn, args.batch, args.rollout, reset=resets, implementation=args.implementation
    )
    graph, optimizer = nnx.graphdef(template), training.adam(args.learning_rate)

    # These three functions are written for one seed. `vmap` runs the seeds side by side.
    def initial_state(key: jax.Array) -> training.State:
        rngs = nnx.Rngs(key)
        params = nnx.state(Policy(args, rngs))
        start = template.rnn.initialize_carry(args.batch), Corridors.begin(rngs(), args)
        return training.State(params, optimizer.init(params), start)

    def loss_of(params: nnx.State, start: tuple, key: jax.Array, index: jax.Array) -> tuple:
        keys = jax.random.split(jax.random.fold_in(key, index), args.rollout)
        end, rollout = nnx.merge(graph, jax.lax.stop_gradient(params)).act(start, keys, args)
        loss = nnx.merge(graph, params).loss(start[0], rollout)
        return loss, (end, {"success": rollout.success()})

    def evaluate(state: training.State, key: jax.Array) -> jax.Array:
        keys = jax.random.split(key, EVALUATION_ROLLOUTS * max(args.rollout, args.corridor))
        return nnx.merge(graph, state.params).act(state.carried, keys, args)[1].success()

    seeds = range(args.seed, args.seed + args.seeds)
    keys = jnp.stack([jax.random.split(jax.random.key(seed), 3) for seed in seeds], axis=1)
    state = jax.jit(jax.vmap(initial_state))(keys[0])
    step = jax.vmap(training.make_step(loss_of, optimizer), in_axes=(0, 0, None))
    with training.open_log(args.logdir) as log:
        actions = args.seeds * args.batch * args.rollout
        trainer = training.Trainer(step, state, keys[1], log, actions, "actions")
        trainer.train(0, args.steps)
        trainer.print_speed()
        successes = jax.jit(jax.vmap(evaluate))(trainer.state, keys[2])
        jaxlstm.tensorboard.ValidationLogger(log)(args.steps, {"success": successes})
    for seed, success in zip(seeds, successes.tolist(), strict=True):
        print(f"seed {seed}: success {success:.1%}, where chance is {1 / DOORS:.0%}")


if __name__ == "__main__":
    main()
