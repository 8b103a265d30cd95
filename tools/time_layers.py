"""Times the training of an LSTM on the CUDA kernels, beside `lax.scan` and PyTorch's cuDNN."""

import argparse
import concurrent.futures
import statistics
import sys

import lstm as benchmark
import lstm_peers
import timing

# T, B and H, which is also D.
SHAPES = {
    "headline": [(128, 16, 128), (128, 64, 256), (128, 64, 512), (1024, 16, 768), (128, 64, 1024)],
    "grid": [(128, b, h) for h in (128, 256, 512, 768, 1024) for b in (16, 64, 256)],
    "tiny": [(3, 2, 8), (2, 3, 40)],
}
PEERS = ["lax.scan", "PyTorch", "jax.experimental.rnn"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", choices=SHAPES)
    parser.add_argument("dtype", choices=benchmark.TOLERANCES)
    parser.add_argument("--every-kernel", action="store_true", help="and not just the planned one")
    args = parser.parse_args()
    forced = [name for name in lstm_peers.OURS if name.startswith("cuda-") and args.every_kernel]
    names = ["cuda", *PEERS, *forced]

    def prepare(steps: int, batch: int, units: int) -> dict[str, lstm_peers.Runner]:
        work = lstm_peers.make_work((steps, batch, units, units), args.dtype, training=True)
        return benchmark.checked_runners(names, work)

    # Compiling takes most of the time. It is all over before anything is timed.
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        prepared = {shape: pool.submit(prepare, *shape) for shape in SHAPES[args.shapes]}

    print(f"LSTM training in {args.dtype} on {timing.machine()}, in ms\n")
    print("| " + " | ".join(["T, B, H", *names]) + " |\n" + "| --- " * (len(names) + 1) + "|")
    rows = []
    for shape, runners in prepared.items():
        if error := runners.exception():
            cells = [f"failed: {error}"]
        else:
            rows.append(timing.interleave(runners.result(), rounds=3))
            cells = [str(rows[-1].get(name, "")) for name in names]
        print("| " + " | ".join([", ".join(map(str, shape)), *cells]) + " |")
    print()
    for peer in PEERS:
        if ratios := [r[peer].milliseconds / r["cuda"].milliseconds for r in rows if peer in r]:
            mean, each = statistics.geometric_mean(ratios), ", ".join(f"{r:.2f}" for r in ratios)
            print(f"cuda against {peer}: {mean:.2f}x as the geometric mean of {each}")
    sys.exit(len(rows) < len(prepared))


if __name__ == "__main__":
    main()
