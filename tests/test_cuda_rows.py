"""The CUDA kernels of the softmax family: which one runs, its values, and its machine code."""

import dataclasses
import itertools
import re

import backends
import jax
import jax.numpy as jnp
import machine_code
import numpy as np
import pytest
from oracle import assert_close, assert_equal, log_softmax, wide

import jaxlstm
from jaxlstm._runtime import extension

pytestmark = pytest.mark.every_combination

F32, BF16, F16 = jnp.float32, jnp.bfloat16, jnp.float16
TYPES = {"F32": F32, "BF16": BF16, "F16": F16}
LAYOUTS = ["short", "block", "cluster", "streamed", "strided"]  # as in ffi/cuda/rows/tiling.h

MODULE = extension.load("cuda").module
built = pytest.mark.skipif(MODULE is None, reason="the CUDA module was not built")
emulated = pytest.mark.skipif(backends.ON_GPU, reason="needs the emulator")


@dataclasses.dataclass(frozen=True)
class Kernel:
    operation: str
    types: tuple  # of x, and for a softmax of y
    flags: tuple  # log and masked for a softmax, and smoothed for a cross-entropy
    layout: str

    @classmethod
    def named(cls, name):
        """From a demangled name, or None if it is not of this family."""
        name = re.sub(r"jaxlstm::|cuda::", "", name)
        if not (found := re.search(r"Job<rows::(\w+)<([^>]*)>, \(rows::Layout\)(\d)", name)):
            return None
        arguments = found[2].split(", ")
        types = tuple(TYPES[a] for a in arguments if a in TYPES)
        flags = tuple(a == "true" for a in arguments if a not in TYPES)
        return cls(found[1], types, flags, LAYOUTS[int(found[3])])


@dataclasses.dataclass(frozen=True)
class Launch:
    kernel: Kernel
    threads: int
    cluster: int

    def __str__(self):
        return f"{self.kernel.layout} {self.cluster}x{self.threads}"


class Card:
    """Runs the kernels, and on the emulator tells which ones ran."""

    def __init__(self, backend, log):
        self.backend, self.log = backend, log

    def run(self, function, *args):
        self.log.write_text("")
        return jax.device_get(self.backend.run(function, *args, loops=False))

    def launches(self):
        lines = (line.split(maxsplit=2) for line in self.log.read_text().splitlines())
        return [Launch(Kernel.named(name), int(t), int(c)) for t, c, name in lines]

    def assert_ran(self, *expected):
        """Each is a layout, the blocks of a cluster and the threads of a block."""
        if not backends.ON_GPU:
            assert [str(launch) for launch in self.launches()] == list(expected)

    def assert_kernels(self, *expected):
        if not backends.ON_GPU:
            assert [launch.kernel for launch in self.launches()] == list(expected)


@pytest.fixture
def card(tmp_path, monkeypatch):
    monkeypatch.setenv("EMULATOR_LOG", str(tmp_path / "launches"))
    with backends.use("cuda-planned") as backend:
        yield Card(backend, tmp_path / "launches")


def normal(shape, dtype=F32, seed=0):
    return (2 * np.random.default_rng(seed).normal(size=shape)).astype(dtype)


def solve_softmax(card, x, dy, name="softmax", where=None, temperature=1.0):
    """Along axis 1, with a result of the type of dy."""

    def function(x, dy, where):
        options = {"temperature": temperature, "dtype": dy.dtype, "implementation": "cuda"}
        y, pull_back = jax.vjp(lambda x: getattr(jaxlstm, name)(x, 1, where, **options), x)
        return y, *pull_back(dy)

    return card.run(function, x, dy, where)


def check_softmax(card, shape, x_type=F32, y_type=None, name="softmax", masked=False):
    x, dy = normal(shape, x_type), normal(shape, y_type or x_type, seed=1)
    keep = np.random.default_rng(2).random(shape) < (0.6 if masked else 1)
    x[~keep], dy[~keep] = np.nan, np.nan
    y, dx = solve_softmax(card, x, dy, name, keep if masked else None, temperature=1.5)
    assert (y.dtype, dx.dtype) == (dy.dtype, x.dtype)

    scale = (-1 if name == "softmin" else 1) / 1.5
    log_p, dy = log_softmax(wide(x) * scale, 1, keep), np.where(keep, wide(dy), 0)
    p = np.exp(log_p)
    if name == "log_softmax":
        expected = log_p, scale * (dy - p * dy.sum(1, keepdims=True))
    else:
        expected = p, scale * p * (dy - (p * dy).sum(1, keepdims=True))
    assert_close(y, expected[0], y.dtype)
    assert_close(dx, expected[1], max(x.dtype, y.dtype, key=lambda t: float(jnp.finfo(t).eps)))
    # The bounds above follow the largest entry, and would let a small one be wrong or missing.
    limits = jnp.finfo(y.dtype)
    relative = max(float(limits.eps), 1e-5)
    np.testing.assert_allclose(wide(y), expected[0], relative, float(limits.smallest_subnormal))
    return y, dx


def solve_loss(card, logits, labels, dloss, smoothing=0.0):
    def function(logits, labels, dloss):
        options = {"label_smoothing": smoothing, "ignore_index": -100, "implementation": "cuda"}
        loss, pull_back = jax.vjp(lambda x: jaxlstm.cross_entropy(x, labels, **options), logits)
        return loss, *pull_back(dloss)

    return card.run(function, logits, np.int32(labels), dloss)


def check_loss(card, shape, dtype=F32, smoothing=0.0):
    rows, width = shape
    logits, dloss = normal(shape, dtype), normal(rows, seed=1)
    labels = np.resize([width - 1, 0, width // 2, width // 3], rows)  # the edges, and between
    loss, dlogits = solve_loss(card, logits, labels, dloss, smoothing)
    target = (np.arange(width) == labels[:, None]) * (1 - smoothing) + smoothing / width
    log_p = log_softmax(wide(logits))
    assert_close(loss, -(target * log_p).sum(1))
    assert_close(dlogits, (np.exp(log_p) - target) * dloss[:, None], dtype)
    return loss, dlogits


@pytest.mark.parametrize(
    ("shape", "dtype", "forward", "backward"),
    [
        ((131, 8), BF16, "short 1x128", "short 1x128"),
        ((35, 13), F16, "strided 1x128", "strided 1x128"),
        ((19, 64), F32, "short 1x128", "block 1x128"),
        ((19, 101), BF16, "short 1x128", "short 1x128"),
        ((67, 128), F16, "block 1x128", "block 1x128"),
        ((17, 519), BF16, "block 1x128", "block 1x128"),
        ((9, 2055), BF16, "block 1x128", "block 1x64"),
        ((5, 4096), F32, "block 1x64", "block 1x128"),
        ((5, 10_001), F32, "block 1x160", "cluster 2x160"),
        ((3, 50_257), BF16, "cluster 4x224", "cluster 8x224"),
        ((1, 256_000), BF16, "cluster 16x256", "cluster 16x512"),
        ((1, 524_301), F32, "streamed 16x512", "streamed 16x512"),
        ((2, 10, 139), BF16, "strided 1x128", "strided 1x128"),
        ((21, 23, 8), F32, "strided 1x128", "strided 1x128"),
        ((5, 9, 33), F32, "strided 1x128", "strided 1x128"),
        ((3, 100, 41), F16, "strided 1x256", "strided 1x256"),
        ((2, 1100, 19), F32, "strided 4x512", "strided 4x512"),
        ((1, 2111, 9), BF16, "strided 4x512", "strided 4x512"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_each_width_gets_its_kernel(card, shape, dtype, forward, backward):
    check_softmax(card, shape, dtype, name="log_softmax" if shape[1] % 2 else "softmax")
    card.assert_ran(forward, backward)


@pytest.mark.parametrize(
    ("shape", "dtype", "smoothing", "forward", "backward"),
    [
        ((131, 8), F16, 0.1, "short 1x128", "short 1x128"),
        ((35, 27), BF16, 0.1, "strided 1x128", "strided 1x128"),
        ((19, 101), F32, 0.0, "short 1x128", "block 1x128"),
        ((9, 1001), BF16, 0.0, "block 1x128", "block 1x128"),
        ((9, 4099), F16, 0.1, "block 1x64", "block 1x128"),
        ((4, 50_257), BF16, 0.1, "cluster 4x224", "block 1x256"),
        ((1, 256_000), F32, 0.0, "cluster 16x256", "block 1x256"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_each_vocabulary_gets_its_kernel(card, shape, dtype, smoothing, forward, backward):
    check_loss(card, shape, dtype, smoothing)
    card.assert_ran(forward, backward)


@emulated
@pytest.mark.parametrize(
    ("blocks", "width", "forward", "backward", "loss_backward"),
    [
        (1, 32_771, "block 1x512", "streamed 1x512", "block 1x256"),
        (1, 49_157, "streamed 1x512", "streamed 1x512", "block 1x256"),
        (8, 140_001, "cluster 8x288", "streamed 8x512", "block 1x256"),
    ],
)
def test_cards_with_small_clusters_or_none(
    card, monkeypatch, blocks, width, forward, backward, loss_backward
):
    monkeypatch.setenv("EMULATOR_CLUSTER_BLOCKS", str(blocks))
    shape = (3 if blocks == 1 else 1, width)
    check_softmax(card, shape, BF16, name="log_softmax")
    card.assert_ran(forward, backward)
    check_loss(card, shape, BF16, smoothing=0.1)
    card.assert_ran(forward, loss_backward)


# For each layout, a shape that takes it in both passes, and the largest cluster to allow.
SHAPES = {
    "short": ((9, 59), 16),
    "block": ((9, 2077), 16),
    "cluster": ((2, 16_411), 16),
    "streamed": ((2, 32_789), 1),
    "strided": ((2, 600, 11), 1),
}


@pytest.fixture
def shape(layout, monkeypatch):
    shape, blocks = SHAPES[layout]
    monkeypatch.setenv("EMULATOR_CLUSTER_BLOCKS", str(blocks))
    return shape


PAIRS = [(x, y) for x in TYPES for y in TYPES]
VARIANTS = list(itertools.product(LAYOUTS, PAIRS, ["softmin", "log_softmax"], [False, True]))


# Every seventh variant gives each layout all four options, and each pair of types a few layouts.
@pytest.mark.parametrize(
    ("layout", "pair", "name", "masked"), backends.sample(VARIANTS, *VARIANTS[::7]), ids=str
)
def test_types_and_masks_choose_the_kernel(card, layout, shape, pair, name, masked):
    x_type, y_type = (TYPES[t] for t in pair)
    check_softmax(card, shape, x_type, y_type, name, masked)
    types = (x_type if y_type in (x_type, F32) else F32), y_type  # XLA widens between 16-bit types
    flags = name == "log_softmax", masked
    card.assert_kernels(
        *(Kernel(op, types, flags, layout) for op in ("Softmax", "SoftmaxGradient"))
    )


# Around each width at which the team or the layout changes. Nine odd rows have every alignment.
LIMITS = [limit + more for limit in (8, 16, 32, 64, 128, 256, 1024, 2048) for more in range(-1, 10)]


@pytest.mark.parametrize("width", backends.sample(sorted(set(LIMITS)), 7, 39, 41, 257, 263, 265))
def test_widths_around_the_limits(card, width):
    for dtype in F32, BF16:
        check_softmax(card, (9, width), dtype)
    check_loss(card, (9, width), F16)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_special_lines(card, shape):
    """The special entries lie at the two ends and in the middle, and so with different threads."""
    inf, nan, tiny, width = np.inf, np.nan, np.exp(-30), shape[1]
    places = [0, width // 2, width - 1]
    entries = [[-30, -inf, 0], [3e38, -3e38, 3e38], [-inf] * 3, [0, inf, 1], [0, 1, nan]]
    rows = np.full((len(entries), width), -inf, np.float32)
    rows[:, places] = entries
    is_label = np.float32(np.arange(width) == width - 1) * np.ones_like(rows)
    expected = np.full(rows.shape, nan)
    expected[:2] = -inf
    expected[:2, places] = [-30, -inf, -tiny], [-np.log(2), -inf, -np.log(2)]
    slopes = np.full(rows.shape, nan)
    slopes[:2] = 0
    slopes[:2, places] = [-tiny, 0, tiny], [-0.5, 0, 0.5]

    def spread(array):
        return np.repeat(array[..., None], shape[2], 2) if len(shape) == 3 else array

    y, dx = solve_softmax(card, spread(rows), spread(is_label), "log_softmax")
    np.testing.assert_allclose(y, spread(expected), 1e-5)
    np.testing.assert_allclose(dx, spread(slopes), 1e-5)
    y, _ = solve_softmax(card, spread(rows), spread(is_label))
    np.testing.assert_allclose(y, spread(np.exp(expected)), 1e-5)

    # After those rows come one that is ignored, and one whose label is no class.
    logits, labels = np.concatenate([rows, rows[-2:]]), [*[width - 1] * len(rows), -100, width]
    loss, dlogits = solve_loss(card, logits, labels, np.ones(len(labels), np.float32))
    np.testing.assert_allclose(loss, [*-expected[:, -1], 0, nan], 1e-5)
    np.testing.assert_allclose(dlogits, [*-slopes, [0] * width, [nan] * width], 1e-5)


def test_an_infinite_temperature_gives_equal_shares(card):
    """Only a traced temperature can be infinite. The empty slots of a share must not become NaN."""

    def function(x, temperature):
        return jaxlstm.softmax(x, temperature=temperature, implementation="cuda")

    y = card.run(function, normal((3, 101)), np.float32(np.inf))
    assert_close(y, np.full((3, 101), 1 / 101))


@pytest.mark.parametrize("shape", [(3, 37, 43), (3, 5, 7, 41)], ids=["rows", "columns"])
def test_each_mapped_temperature_reaches_its_own_lines(card, shape):
    x, temperatures = normal(shape), np.float32([0.5, 1, 3])

    def function(x, temperature):
        return jaxlstm.softmax(x, 1, temperature=temperature, implementation="cuda")

    expected = [np.exp(log_softmax(wide(a) / t, 1)) for a, t in zip(x, temperatures, strict=True)]
    assert_close(card.run(jax.vmap(function), x, temperatures), np.stack(expected))


@emulated
@pytest.mark.parametrize("shape", [(3, 4099), (2, 16_411), (1, 600, 19)], ids=str)
def test_the_order_of_threads_changes_no_bit(card, shape, monkeypatch):
    results = []
    for order in range(3):
        monkeypatch.setenv("EMULATOR_ORDER", str(order))
        results.append([check_softmax(card, shape), check_loss(card, shape[:2], smoothing=0.1)])
        assert_equal(results[-1], results[0])


@emulated
@pytest.mark.parametrize(
    ("fault", "shape", "error"),
    [
        ("barrier", (3, 4099), "Not equal to tolerance"),
        ("cluster-barrier", (2, 16_411), "a block that is not running"),
        ("overrun", (1, 100, 41), "a write outside shared memory"),
    ],
)
def test_planted_faults_are_caught(card, fault, shape, error, monkeypatch):
    monkeypatch.setenv("EMULATOR_FAULT", fault)
    with pytest.raises(Exception, match=error):
        check_softmax(card, shape)


@built
def test_the_family_lowers_to_our_calls():
    def loss(x):
        y = jaxlstm.log_softmax(x, implementation="cuda")
        return jaxlstm.cross_entropy(y, jnp.zeros(3, int), implementation="cuda").sum()

    traced = jax.jit(jax.grad(loss)).trace(jax.ShapeDtypeStruct((3, 5), jnp.float16))
    targets = backends.targets(traced.lower(lowering_platforms=("cuda",)).as_text())
    ops, passes = ("softmax", "cross_entropy"), ("forward", "backward")
    assert set(targets) == {f"cuda_{op}_{name}" for op in ops for name in passes}


# A softmax has 7 pairs of types and 4 options in each pass. The loss has 3 types, with and without
# smoothing, and its gradient needs only 3 of the layouts.
KERNELS = len(LAYOUTS) * (2 * 7 * 4 + 3 * 2) + 3 * 3


@built
def test_no_kernel_spills_registers():
    """A spilled register goes to the stack."""
    for report in machine_code.resource_reports(MODULE.__file__):
        usage = re.findall(r"4rows5Lines\S+\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", report)
        assert usage == [("0", "0")] * KERNELS


@pytest.fixture(scope="module")
def code():
    """The sm_90 instructions of each kernel."""
    named = machine_code.kernels(MODULE.__file__)
    found = {kernel: listing for name, listing in named.items() if (kernel := Kernel.named(name))}
    assert len(found) == KERNELS
    return found


def is_masked(kernel):
    return kernel.operation.startswith("Softmax") and kernel.flags[1]


def share(kernel):
    """The elements that a thread holds, apart from the two at the edges of a row."""
    if kernel.layout in ("block", "cluster"):
        return 32 if kernel.operation.endswith("Gradient") or is_masked(kernel) else 64
    return {"short": 8, "streamed": 32, "strided": 16}[kernel.layout]


def budget(kernel):
    """Instructions for each element: 16, but for these. docs/cuda-kernels.md has the reasons."""
    if kernel.layout == "short":
        return 50 if is_masked(kernel) else 45
    if is_masked(kernel):
        return 33
    is_log = kernel.operation.startswith("Softmax") and kernel.flags[0]
    is_smoothed = kernel.operation == "CrossEntropy" and kernel.flags[0]
    if kernel.operation == "SoftmaxGradient":
        return 23 if is_log else 18 if kernel.layout == "cluster" else 16
    if kernel.layout == "cluster" or F32 in kernel.types:
        return 19 if is_log else 18 if is_smoothed else 16
    return 16


@built
def test_instructions_for_each_element(code):
    """These kernels have no loop, so no thread runs more instructions than its kernel has."""
    held = {k: listing for k, listing in code.items() if k.layout in ("short", "block", "cluster")}
    for kernel, listing in held.items():
        assert all(i.target is None or i.target >= i.address for i in listing), kernel
    counts = {kernel: len(listing) / share(kernel) for kernel, listing in held.items()}
    assert {kernel: n for kernel, n in counts.items() if n > budget(kernel)} == {}


@built
@pytest.mark.parametrize(("layout", "most"), [("streamed", 16), ("strided", 34)])
def test_instructions_for_each_element_of_a_round(code, layout, most):
    """A round is one turn of a loop that loads. These have one type, and no mask."""
    for kernel, listing in code.items():
        if kernel.layout != layout or is_masked(kernel) or len(set(kernel.types)) > 1:
            continue
        loops = [
            [i for i in listing if end.target <= i.address <= end.address]
            for end in listing
            if end.target is not None
        ]
        rounds = [loop for loop in loops if any(i.name == "LDG" for i in loop)]
        assert rounds or kernel.operation == "CrossEntropyGradient", kernel
        assert all(len(loop) <= most * share(kernel) for loop in rounds), kernel


@built
def test_nothing_branches_for_each_element_or_divides(code):
    for kernel, listing in code.items():
        assert not any(i.name == "CALL" or i.opcode.startswith("I2F.U32.RP") for i in listing), (
            kernel
        )
        # A block has a branch for each step of a merge, and none for its 32 or 64 elements.
        if kernel.layout in ("block", "cluster"):
            assert sum(i.name == "BRA" for i in listing) <= 16, kernel


@built
def test_rows_move_once_and_in_vectors(code):
    def moved(listing, name):
        return sum(
            int(m[1])
            for i in listing
            if i.name == name and (m := re.search(r"\.(64|128)", i.opcode))
        )

    for kernel, listing in code.items():
        if kernel.layout in ("block", "cluster") and not is_masked(kernel):
            x, y = (jnp.finfo(kernel.types[i]).bits * share(kernel) for i in (0, -1))
            expected = {
                "Softmax": (x, y),
                "SoftmaxGradient": (2 * y, x),
                "CrossEntropy": (x, 0),
                "CrossEntropyGradient": (x, x),
            }
            assert (moved(listing, "LDG"), moved(listing, "STG")) == expected[kernel.operation], (
                kernel
            )


@built
def test_a_share_is_in_flight_all_at_once(code):
    """No instruction waits for one of a thread's vectors until it has asked for the last."""
    for kernel, listing in code.items():
        if kernel.layout not in ("block", "cluster") or is_masked(kernel):
            continue
        loads = [n for n, i in enumerate(listing) if re.match(r"LDG\S*\.(64|128)", i.opcode)]
        pending = 0  # a bit for each scoreboard that a vector will signal
        for n in range(loads[0], loads[-1] + 1):
            assert not listing[n].schedule >> 11 & pending, (kernel, listing[n].text)
            if n in loads:
                pending |= 1 << (listing[n].schedule >> 5 & 7) & 63
