"""The LSTM of Resemblyzer's speaker encoder, and what it reads: the power in mel bands, with no
logarithm, so that the bands differ in size by orders of magnitude."""

import pathlib
import wave
from collections.abc import Sequence

import numpy as np

import jaxlstm

RATE, WINDOW, HOP = 16_000, 400, 160  # samples in a second, in a frame, and between two frames
BANDS, UNITS, LAYERS = 40, 256, 3
CLIP_FRAMES = 160


def load(checkpoint: pathlib.Path) -> jaxlstm.nnx.LSTM:
    import torch

    lstm = torch.nn.LSTM(BANDS, UNITS, LAYERS, batch_first=True)
    state = torch.load(checkpoint, map_location="cpu", weights_only=True)["model_state"]
    lstm.load_state_dict({name: state[f"lstm.{name}"] for name in lstm.state_dict()})
    return jaxlstm.nnx.LSTM.from_torch(lstm)


def features(paths: Sequence[pathlib.Path]) -> np.ndarray:
    """[clips, CLIP_FRAMES, BANDS], from all the recordings end to end."""
    sound = np.concatenate([_read(path) for path in paths])
    if len(sound) < WINDOW + CLIP_FRAMES * HOP:
        raise SystemExit(f"the speech must last at least {(WINDOW + CLIP_FRAMES * HOP) / RATE} s")
    frames = np.lib.stride_tricks.sliding_window_view(sound, WINDOW)[::HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    bands = power[: len(power) // CLIP_FRAMES * CLIP_FRAMES] @ _mel_filters()
    return bands.reshape(-1, CLIP_FRAMES, BANDS).astype(np.float32)


def _read(path: pathlib.Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        if (file.getframerate(), file.getsampwidth(), file.getnchannels()) != (RATE, 2, 1):
            raise SystemExit(f"{path} must have one channel of 16 bits at {RATE} Hz")
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15


def _mel_filters() -> np.ndarray:
    """[frequencies, BANDS]: triangles of equal area on Slaney's scale. That is linear up to 1 kHz,
    which is 15 mels, and then grows by a factor of 6.4 in every 27 mels."""
    mels = np.linspace(0, 15 + 27 * np.log(RATE / 2000) / np.log(6.4), BANDS + 2)
    edges = 1000 * np.where(mels < 15, mels / 15, 6.4 ** ((mels - 15) / 27))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.stack([np.interp(hertz, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners], -1)
