"""Times the training of an LSTM on the CUDA kernels, beside `lax.scan` and PyTorch's cuDNN.

Every result is checked first, and each row is printed as soon as it has been timed.
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence

import jax
import lstm as benchmark
import lstm_peers
import numpy as np
import timing

import jaxlstm
from jaxlstm._check.trial import milliseconds_in_a_burst
from jaxlstm._recurrence import cuda

Shape = tuple[int, int, int]  # T, B and H, which is also D
Timer = Callable[[], float]  # gives the milliseconds of one call
Prepared = tuple[Iterable[np.ndarray], Timer] | None  # with the results; None if it cannot run

SHAPES = {
    "headline": [(128, 64, 256), (128, 64, 512), (1024, 16, 768), (128, 16, 128), (128, 64, 1024)],
    "grid": [(128, b, h) for h in (128, 256, 512, 768, 1024) for b in (16, 64, 256)],
    "tiny": [(4, 2, 8), (2, 3, 40)],
}
ROUNDS = 5
IN_JAX = lstm_peers.BUILDERS | {
    "lean loop": functools.partial(lstm_peers.our_cuda_kernel, cuda.LEAN_LOOP)
}


def make_work(shape: Shape, dtype: str) -> lstm_peers.Work:
    return lstm_peers.make_work((*shape, shape[-1]), dtype, training=True)


def prepare_in_jax(name: str, work: lstm_peers.Work) -> Prepared:
    run = IN_JAX[name](work)
    return run and (list(run()), functools.partial(milliseconds_in_a_burst, run))


# The next three functions run in PyTorch's own process. It waits for the whole card, which CUDA
# forbids while another thread of the process is capturing a graph, as XLA's may be.
@functools.lru_cache(1)
def pytorch_runner(shape: Shape, dtype: str) -> lstm_peers.Runner | None:
    return lstm_peers.pytorch(make_work(shape, dtype))


def pytorch_results(shape: Shape, dtype: str) -> list[np.ndarray] | None:
    run = pytorch_runner(shape, dtype)
    return run and [tensor.float().cpu().numpy() for tensor in run()]


def pytorch_milliseconds(shape: Shape, dtype: str) -> float:
    return milliseconds_in_a_burst(pytorch_runner(shape, dtype))


def prepare_pytorch(process: concurrent.futures.Executor, shape: Shape, dtype: str) -> Prepared:
    results = process.submit(pytorch_results, shape, dtype).result()
    return results and (
        results,
        lambda: process.submit(pytorch_milliseconds, shape, dtype).result(),
    )


def checked_timers(
    names: Sequence[str], shape: Shape, dtype: str, process: concurrent.futures.Executor
) -> tuple[dict[str, Timer], list[str]]:
    """Those that can do the work and get it right, and what went wrong with any others."""
    work = make_work(shape, dtype)
    # Compiling takes most of the time. It is all over before anything is timed.
    with concurrent.futures.ThreadPoolExecutor(len(names)) as threads:
        prepared = {
            name: threads.submit(prepare_pytorch, process, shape, dtype)
            if name == "PyTorch"
            else threads.submit(prepare_in_jax, name, work)
            for name in names
        }
        with jax.default_matmul_precision("highest"):
            expected = lstm_peers.scan(work.in_float32())()
    # On a GPU, every library multiplies float32 as TF32, which has the digits of float16.
    tolerance = max(benchmark.TOLERANCES[dtype], benchmark.TOLERANCES["float16"])
    timers, faults = {}, []
    for name, future in prepared.items():
        if future.exception():
            faults.append(f"{name} failed: {future.exception()!r}")
        elif future.result():
            results, timer = future.result()
            pairs = zip(results, expected, strict=True)
            if (error := np.max([timing.relative_error(*pair) for pair in pairs])) <= tolerance:
                timers[name] = timer
            else:
                faults.append(f"{name} is off by {error:.1e}")
        elif name == "cuda" or (name == "PyTorch" and timing.on_gpu()):
            faults.append(f"{name} cannot run here")
    return timers, faults


def planned_kernel(shape: Shape, dtype: str) -> str:
    steps, batch, units = shape
    x, kernel = (
        jax.ShapeDtypeStruct(s, dtype) for s in [(batch, steps, units), (units, 4 * units)]
    )
    reason = jaxlstm.explain(x, jaxlstm.LSTMWeights(kernel, kernel), implementation="cuda").reason
    return reason.partition("(the ")[2].partition(" kernel")[0]


def print_row(cells: Iterable[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", choices=SHAPES)
    parser.add_argument("dtype", choices=benchmark.TOLERANCES)
    parser.add_argument("--every-kernel", action="store_true", help="and not just the planned one")
    args = parser.parse_args()
    peers = ["PyTorch", "lax.scan", "lean loop"] + ["jax.experimental.rnn"] * (
        args.dtype == "float32"
    )
    forced = [name for name in lstm_peers.OURS if name.startswith("cuda-") and args.every_kernel]
    names = ["cuda", *peers, *forced]

    print(f"LSTM training in {args.dtype} on {timing.machine()}, in ms\n")
    print_row(["T, B, H", "Kernel", *names])
    print_row(["---"] * (len(names) + 2))
    rows, has_failed = [], False
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for shape in SHAPES[args.shapes]:
            timers, faults = checked_timers(names, shape, args.dtype, process)
            rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS)]
            rows.append({name: statistics.median(r[name] for r in rounds) for name in timers})
            cells = [f"{rows[-1][name]:.3g}" if name in timers else "" for name in names]
            label = ", ".join(map(str, shape))
            print_row([label, planned_kernel(shape, args.dtype), *cells, *faults])
            has_failed |= bool(faults)
    print()
    for peer in peers:
        if ratios := [row[peer] / row["cuda"] for row in rows if peer in row and "cuda" in row]:
            mean, each = statistics.geometric_mean(ratios), ", ".join(f"{r:.2f}" for r in ratios)
            print(f"cuda against {peer}: {mean:.2f}x as the geometric mean of {each}")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
