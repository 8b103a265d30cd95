"""The sound that `export_step.py` learns from and `stream.py` plays: a faint tone in noise."""

import numpy as np

FRAME = 64  # samples
CLIP_FRAMES = 16
PITCHES = 8


def draw(rng: np.random.Generator, clips: int, frames: int) -> tuple[np.ndarray, np.ndarray]:
    """Spectra [clips, frames, FRAME], and each clip's pitch. One frame is too noisy to tell it."""
    pitches = rng.integers(PITCHES, size=clips)
    time = np.arange(frames * FRAME) / FRAME
    cycles = (3 + 3 * pitches[:, None]) * time + rng.random((clips, 1))
    sound = 0.3 * np.sin(2 * np.pi * cycles) + rng.standard_normal(cycles.shape)
    spectra = np.abs(np.fft.fft(sound.reshape(clips, frames, FRAME), norm="ortho"))
    return (spectra - 1).astype(np.float32), pitches.astype(np.int32)
