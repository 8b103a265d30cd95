"""The sound that `stream.py` learns from and plays: a faint tone in noise."""

import numpy as np

FRAME = 64  # samples in a spectrum
CLIP_FRAMES = 16
PITCHES = 8


def sound(rng: np.random.Generator, clips: int, samples: int) -> tuple[np.ndarray, np.ndarray]:
    """Waveforms [clips, samples], and each clip's pitch."""
    pitches = rng.integers(PITCHES, size=clips)
    cycles = (3 + 3 * pitches[:, None]) * np.arange(samples) / FRAME + rng.random((clips, 1))
    waves = 0.3 * np.sin(2 * np.pi * cycles) + rng.standard_normal(cycles.shape)
    return waves.astype(np.float32), pitches.astype(np.int32)


def draw(rng: np.random.Generator, clips: int, frames: int) -> tuple[np.ndarray, np.ndarray]:
    """Spectra [clips, frames, FRAME], and each clip's pitch. One frame is too noisy to tell it."""
    waves, pitches = sound(rng, clips, frames * FRAME)
    spectra = np.abs(np.fft.fft(waves.reshape(clips, frames, FRAME), norm="ortho"))
    return (spectra - 1).astype(np.float32), pitches
