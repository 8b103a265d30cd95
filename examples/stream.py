"""Loads a step that `export_step.py` wrote, streams frames through it, and prints its latency.

It needs none of the model's code. Latency runs from a frame's NumPy array to that of the answer.
"""

import argparse
import pathlib
import struct
import time

import jax
import jax.numpy as jnp
import numpy as np
import tones

import jaxlstm  # noqa: F401  (importing it registers the kernels that the step calls)


def load(path: pathlib.Path) -> jax.export.Exported:
    try:
        return jax.export.deserialize(bytearray(path.read_bytes()))
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from error
    except (struct.error, TypeError, ValueError, NotImplementedError) as error:
        raise SystemExit(f"{path} is not an exported step: {error}") from error


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=pathlib.Path, help="the file that export_step.py wrote")
    parser.add_argument("--clips", type=int, default=500, help="how many each stream plays")
    args = parser.parse_args(argv)
    if args.clips < 1:
        parser.error(f"argument --clips: must be positive, not {args.clips}")

    exported = load(args.path)
    jax.config.update("jax_platforms", "cpu")  # which is what the step was exported for
    zeros = [jnp.zeros(array.shape, array.dtype) for array in exported.in_avals]
    (carry, silence, starts), _ = exported.in_tree.unflatten(zeros)
    step = jax.jit(exported.call)
    step(carry, np.asarray(silence), np.asarray(starts))  # compiles it before the first frame

    rng, streams = np.random.default_rng(1), len(starts)
    seconds, correct = [], []
    for _ in range(args.clips):
        clips, pitches = tones.draw(rng, streams, tones.CLIP_FRAMES)
        for t in range(tones.CLIP_FRAMES):
            frames, starts = clips[:, t].copy(), np.full(streams, t == 0)
            begun = time.perf_counter()
            carry, answer = step(carry, frames, starts)
            answer = np.asarray(answer)
            seconds.append(time.perf_counter() - begun)
        correct.append(answer.argmax(-1) == pitches)
    median, tail = 1e6 * np.percentile(seconds, [50, 99])
    print(f"{len(seconds)} frames of {streams} stream(s), accuracy {np.mean(correct):.1%}")
    print(f"latency: median {median:.0f} us, 99th percentile {tail:.0f} us")


if __name__ == "__main__":
    main()
