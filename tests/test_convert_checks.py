"""A reader runs its source, leaves it as it was, and refuses what it cannot reproduce."""

import copy
import functools
import gc
import random

import backends
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen as nn
from flax import nnx
from oracle import assert_close, assert_equal
from sources import QuickLayers, X, layer_of, random_like, run, run_torch, sequential
from torch.nn.utils import parametrizations

import jaxlstm
from jaxlstm import convert

pytestmark = pytest.mark.filterwarnings("ignore:.*destroy the mask information")

ZEROS = dict.fromkeys(["kernel_init", "recurrent_kernel_init"], jax.nn.initializers.zeros)


@pytest.fixture
def layers(keras, lenient):
    return QuickLayers(keras)


def torch_lstm(**settings):
    torch.manual_seed(0)
    return torch.nn.LSTM(3, 5, batch_first=True, **settings)


def on_output(change):
    return lambda rnn: rnn.register_forward_hook(lambda m, _, out: (change(m, out[0]), out[1]))


def on_input(change):
    return lambda rnn: rnn.register_forward_pre_hook(lambda _, args: change(*args))


HOOKS = {
    "doubles": on_output(lambda _, y: 2 * y),
    "changes by one rounding": on_output(lambda _, y: y * 1.01),
    "clamps y": on_output(lambda _, y: y.clamp(-0.99, 0.99)),
    "acts in training": on_output(lambda m, y: torch.dropout(y, 0.5, m.training)),
    "works in place": on_output(lambda _, y: y.neg_()),
    "clamps x": on_input(lambda x, *state: (x.clamp(-100, 100), *state)),
    "fills in gaps": on_input(lambda x, *state: (x.nan_to_num(), *state)),
    "drops the state": on_input(lambda x, *_: (x,)),
    "supplies a state": on_input(lambda x, state=None: (x, state or (x.new_ones(1, 3, 5),) * 2)),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_torch_hook_that_changes_anything_is_refused(name):
    rnn = torch_lstm().bfloat16().eval()
    HOOKS[name](rnn)
    with pytest.raises(ValueError, match=r"A hook changes the .* `state_dict\(\)`"):
        convert.from_torch(rnn)


def test_a_global_torch_hook_counts_and_a_failing_one_is_named():
    with torch.nn.modules.module.register_module_forward_hook(lambda *a: 2 * a[2]):
        cell = torch.nn.GRUCell(3, 5)
        with pytest.raises(ValueError, match="A hook changes the results"):
            convert.from_torch(cell)
    rnn = torch_lstm()
    rnn.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ValueError, match=r"is run to check .* ZeroDivisionError"):
        convert.from_torch(rnn)
    assert "forward" not in vars(rnn)


def test_reading_leaves_a_torch_model_and_the_random_state_alone():
    rnn = torch_lstm(num_layers=2, dropout=0.5)
    parametrizations.spectral_norm(rnn, "weight_hh_l0")
    model = torch.nn.ModuleDict({"rnn": rnn, "statistics": torch.nn.BatchNorm1d(5)})
    rnn.parametrizations.weight_hh_l0.original.data.normal_()  # so that u and v would move

    def observe(module, inputs, outputs):
        assert inputs[0].isfinite().all()
        outputs[0].retain_grad()
        model.statistics(outputs[0].flatten(0, 1))
        module.seen = random.random(), np.random.rand(), torch.rand(())
        return outputs[0].clone(), outputs[1]

    def state():
        tensors = {key: value.numpy().copy() for key, value in model.state_dict().items()}
        generators = random.getstate()[1], np.random.get_state()[1:3], torch.get_rng_state().numpy()
        return tensors, generators, [*map(id, model.parameters()), rnn.training, len(vars(rnn))]

    rnn.register_forward_hook(observe)
    before = state()
    with torch.inference_mode():
        converted = convert.from_torch(model)
    np.testing.assert_equal(state(), before)
    assert_close(layer_of(converted, deterministic=True)(X), run_torch(model.eval().rnn))


def test_the_comparison_refuses_what_nothing_else_shows():
    class Swapped(torch.nn.LSTM):
        def permute_hidden(self, hx, permutation):
            return hx[::-1]

    with pytest.raises(ValueError, match=r"Swapped does not compute .* output is off by"):
        convert.from_torch(Swapped(3, 5, batch_first=True))


def test_a_weight_that_a_wrapper_assigns_must_be_up_to_date():
    model = torch.nn.ModuleDict({"rnn": torch_lstm()})
    model.raw = torch.nn.Parameter(model.rnn.weight_hh_l0.data)
    del model.rnn._parameters["weight_hh_l0"]
    model.rnn.weight_hh_l0 = model.raw.clone()  # as weight dropout does in each call
    assert_close(run(convert.from_torch(model)), run_torch(model.rnn))
    model.raw.data += 1
    with pytest.raises(ValueError, match="`weight_hh_l0` is no parameter"):
        convert.from_torch(model)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_chaotic_models_with_features_of_any_size_load(kind, dtype):
    for seed, gain in enumerate([1, 5, 30, 300] * 2):
        torch.manual_seed(seed)
        rnn = getattr(torch.nn, kind)(6, 16, num_layers=3).requires_grad_(False)
        for weight in rnn.parameters():
            weight *= gain
        rnn.weight_ih_l0 *= torch.logspace(-3, 2, 6)
        converted = convert.from_torch(rnn.to(getattr(torch, dtype)))
        assert converted.settings["param_dtype"] == dtype


def test_a_reader_works_while_its_caller_is_traced():
    rnn = torch_lstm()
    assert_close(jax.jit(lambda x: jaxlstm.nnx.LSTM.from_torch(rnn)(x))(X), run_torch(rnn))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_torch_s_other_recurrent_modules_are_named():
    model = torch.nn.ModuleDict({"rnn": torch_lstm()})
    dynamic = torch.ao.quantization.quantize_dynamic(model)
    cell = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.GRUCell(3, 5)))
    static = torch.ao.nn.quantizable.LSTM(3, 5)
    for quantised in dynamic, cell, static:
        for source in quantised, quantised.state_dict(), {"model": quantised.state_dict()}:
            with pytest.raises((TypeError, ValueError), match=r"quantised.* the float model"):
                convert.from_torch(source)
    scripted = torch.jit.script(torch.nn.GRUCell(3, 5))
    with pytest.raises(TypeError, match=r"a scripted or traced GRUCell.*`state_dict\(\)`"):
        convert.from_torch(scripted)
    model.update({"a": torch.nn.RNN(5, 2), "b": static, "c": scripted})
    listing = r"'rnn.': an LSTM.*\n.*'a.': a plain RNN\n.*'b.': a quantised LSTM\n.*'c.': a script"
    with pytest.raises(ValueError, match=listing):
        convert.from_torch(model)
    assert convert.from_torch(model, "rnn.").hidden_features == 5


def functional(keras, build):
    inputs = keras.Input((None, 3))
    return keras.Model(inputs, build(inputs))


def subclassed(keras, call, *inputs, **parts):
    model = type("Subclassed", (keras.Model,), {"call": call})()
    for name, part in parts.items():
        setattr(model, name, part)
    model(*inputs)
    return model


def test_a_keras_mask_is_demanded(keras, layers):
    def stack(x):
        mask = keras.ops.any(x != 0, axis=-1)
        return layers.GRU(2)(layers.Dropout(0.5)(layers.GRU(4)(x, mask=mask)), mask=mask)

    model = functional(keras, stack)
    model.set_weights(random_like(model.get_weights()))
    mask = np.random.default_rng(0).random((4, 6)) < 0.7
    x, layer = X * mask[..., None], layer_of(convert.from_keras(model))
    with pytest.raises(ValueError, match="always supplied a mask"):
        layer(x)
    assert_close(layer(x, mask=mask), jax.jit(model)(x) * mask[..., None])


def test_what_a_keras_model_supplies_is_demanded(keras, layers):
    def embedded(self, tokens):
        return self.rnn(self.embedding(tokens))

    def indexed(self, tokens):
        return self.rnn(jnp.ones((5, 3))[tokens])

    def from_first_step(self, batch):
        return self.rnn(batch["x"], initial_state=jnp.tile(batch["x"][:, 0, :1], 4))

    gru, tokens = functools.partial(layers.GRU, 4), np.ones((4, 6), np.int32)
    masking = layers.Embedding(5, 3, mask_zero=True, embeddings_initializer="ones")
    masked = sequential(keras, [layers.Masking(), gru()])
    drops_mask = layers.Lambda(lambda x: x + 0)
    computed = functional(keras, lambda x: gru()(x, keras.ops.tile(x[:, 0, :1], (1, 4))))
    for source, requires in [
        (masked, ["mask"]),
        (masked.layers[-1], ["mask"]),
        (sequential(keras, [layers.Masking(), keras.Sequential([gru()])]), ["mask"]),
        (functional(keras, lambda x: gru()(x, mask=x[..., 0] > 0)), ["mask"]),
        (subclassed(keras, embedded, tokens, rnn=gru(), embedding=masking), ["mask"]),
        (sequential(keras, [gru(), layers.Masking()]), []),
        (sequential(keras, [layers.Masking(), keras.Sequential([drops_mask, gru()])]), []),
        (functional(keras, masked.layers[-1]), []),
        (subclassed(keras, indexed, tokens, rnn=gru()), []),
        (computed, ["initial_carry"]),
        (computed.layers[-1], ["initial_carry"]),
        (subclassed(keras, from_first_step, {"x": X}, rnn=gru()), ["initial_carry"]),
    ]:
        assert list(convert.from_keras(source).settings.get("requires", ())) == requires


def test_a_keras_subclass_that_cannot_be_followed_leaves_its_demands_unset(keras, layers):
    def decoder(self, x, state):
        return self.rnn(x, initial_state=state)

    model = subclassed(keras, decoder, X, X[:, 0], rnn=layers.GRU(3))
    nested = sequential(keras, [layers.Masking(), keras.Sequential([layers.GRU(3)])])
    for converted in map(convert.from_keras, [model, model.rnn, nested.layers[1].layers[0]]):
        with pytest.raises(ValueError, match="does not record `requires`"):
            layer_of(converted)
    layer = layer_of(converted, requires=("initial_carry",))
    with pytest.raises(ValueError, match="always supplied its initial state"):
        layer(X)


def test_a_mask_from_an_outer_keras_model_is_never_lost(keras, layers):
    """Neither an inner model with its own `Input` nor its layers keep a trace of that mask."""

    def inner():
        return functional(keras, layers.GRU(3))

    def within_subclass(part, x):
        parts = {"part": part, "masking": layers.Masking()}
        return subclassed(keras, lambda self, x: self.part(self.masking(x)), x, **parts)

    def is_known(source):
        converted = convert.from_keras(source)
        assert "requires" not in converted.settings
        return "requires" not in converted.unset

    masked, deep, plain, hidden, alone = (inner() for _ in range(5))
    listed = sequential(keras, [layers.GRU(3)])
    embedding = layers.Embedding(5, 3, embeddings_initializer="ones")
    encoder = keras.Sequential([keras.Input((None,), dtype="int32"), embedding, layers.GRU(3)])
    outer_models = [
        sequential(keras, [layers.Masking(), masked]),
        sequential(keras, [layers.Masking(), listed]),
        sequential(keras, [layers.Masking(), functional(keras, deep)]),
        sequential(keras, [plain]),
        within_subclass(hidden, X),
        within_subclass(encoder, np.ones((4, 6), np.int32)),
    ]
    assert convert.from_keras(masked).settings["requires"] == ("mask",)
    assert not any(is_known(model.layers[-1]) for model in (masked, listed, deep, hidden))
    assert not any(map(is_known, (deep, hidden)))
    assert all(is_known(model.layers[-1]) for model in (plain, alone, encoder))
    assert all(map(is_known, (plain, alone, encoder)))

    layer = masked.layers[-1]
    del outer_models, masked
    gc.collect()
    with pytest.raises(ValueError, match="does not record `requires`"):
        layer_of(convert.from_keras(layer))


def test_a_keras_mask_must_reach_every_layer_of_a_stack(keras, layers):
    def pair():
        first = layers.GRU(3)
        first.supports_masking = False  # as in Keras 3.16, which hands no mask on
        return first, layers.GRU(3)

    def different_masks(x):
        return layers.GRU(3)(layers.GRU(3)(x, mask=x[..., 0] > 0), mask=x[..., 1] > 0)

    flat = sequential(keras, [layers.Masking(), *pair()])
    nested = sequential(keras, [layers.Masking(), keras.Sequential(list(pair()))])
    late = functional(keras, lambda x: layers.GRU(3)(layers.GRU(3)(x), mask=x[..., 0] > 0))
    for source in flat, flat.layers[1:], nested, late:
        with pytest.raises(ValueError, match=r"gives a mask to 'gru.*' and none to 'gru"):
            convert.from_keras(source)
    with pytest.raises(ValueError, match="get different masks"):
        convert.from_keras(functional(keras, different_masks))


def test_a_stateful_keras_layer_keeps_its_state_and_demands_one(keras, layers):
    rnn = layers.LSTM(4, stateful=True, dropout=0.5)
    model = keras.Sequential([keras.Input(batch_shape=X.shape), rnn])
    model.set_weights(random_like(model.get_weights()))
    model(X)
    before = [variable.numpy() for variable in model.variables]
    layer = layer_of(convert.from_keras(model))
    assert_equal([variable.numpy() for variable in model.variables], before)
    with pytest.raises(ValueError, match="always supplied its initial state"):
        layer(X)
    h, c = (state.numpy() for state in rnn.states)
    assert_close(layer(X, convert.to_carry(layer, [h], [c])), model(X))


def test_keras_models_that_are_more_than_their_weights(keras, layers):
    class Peepholes(keras.layers.LSTMCell):
        def _compute_carry_and_output_fused(self, z, c):
            return super()._compute_carry_and_output_fused((z[0] + c, *z[1:]), c)

    class Wrapper(keras.layers.Layer):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def build(self, shape):
            self.inner.build(shape)

        def call(self, x):
            return self.inner(x)

    def hard_sigmoid(x):  # as in Keras 2
        return keras.ops.clip(0.2 * x + 0.5, 0, 1)

    def relu(x):
        return keras.ops.clip(x, 0, 100)

    def twice(self, x):
        return self.rnn(self.rnn(x))

    shared, patched = layers.GRU(3), layers.GRU(3)
    patched.call = patched.call
    distributed = [
        layers.Reshape((-1, 2, 3)),
        layers.TimeDistributed(layers.GRU(3, return_sequences=False)),
    ]

    def backwards(x):
        mask = x[..., 0] > 0
        return layers.GRU(2)(layers.GRU(4, go_backwards=True)(x, mask=mask), mask=mask)

    for source, message in [
        ([layers.RNN(Peepholes(4, recurrent_initializer="zeros"))], "overrides `LSTMCell._compute"),
        ([patched], "overrides `GRU.call`"),
        ([*distributed, layers.GRU(2)], r"\.layer: a GRU from 3 .*\n.*: a GRU from 3 .* to 2"),
        ([Wrapper(layers.GRU(3)), layers.GRU(2)], r"\.inner is inside a layer"),
        ([layers.GRU(3, recurrent_activation=hard_sigmoid)], "called 'hard_sigmoid', but"),
        ([layers.GRU(3, activation=relu)], "called 'relu', but"),
        (functional(keras, backwards), "a mask that Keras does not flip"),
        (functional(keras, lambda x: shared(shared(x))), "called more than once"),
        (subclassed(keras, twice, X, rnn=layers.GRU(3)), "called more than once"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            convert.from_keras(sequential(keras, source) if isinstance(source, list) else source)


@pytest.mark.parametrize("policy", backends.sample(["bfloat16", "mixed_float16"], "bfloat16"))
def test_keras_cells_of_16_bits_with_jax_s_activations(keras, layers, policy):
    cell = layers.LSTMCell(4, recurrent_activation=jax.nn.sigmoid, dtype=policy)
    cell.build((None, 3))
    cell.set_weights([8 * array for array in random_like(cell.get_weights())])
    assert convert.from_keras(cell).settings["activations"] == ("sigmoid", "tanh", "tanh")


def nnx_cell():
    cell = nnx.OptimizedLSTMCell(3, 5, **ZEROS, rngs=nnx.Rngs(0))
    nnx.update(cell, random_like(nnx.state(cell, nnx.Param)))
    return cell


def test_a_frozen_flax_bias_is_read_and_never_taken_for_zero():
    class Frozen(nnx.Variable):
        pass

    rnn = nnx.RNN(nnx_cell())
    rnn.cell.dense_h.bias = Frozen(jnp.ones(20))
    before = copy.deepcopy(nnx.to_pure_dict(nnx.state(rnn, nnx.RngCount)))
    converted = convert.from_flax(rnn)
    assert_equal(nnx.to_pure_dict(nnx.state(rnn, nnx.RngCount)), before)
    assert_close(run(converted), rnn(X))
    assert_equal(convert.from_flax(nnx.state(rnn)).params, converted.params)
    assert_equal(convert.from_flax(jaxlstm.nnx.RNN(rnn.cell)).params, converted.params)
    with pytest.raises(ValueError, match=r"no `dense_h/bias`. If that is frozen"):
        convert.from_flax(nnx.state(rnn, nnx.Param))


def test_flax_sources_that_are_more_than_their_weights():
    class Clamped(nnx.RNN):
        def __call__(self, x, **options):
            return super().__call__(x.clip(-100, 100), **options)

    def doubled(call, args, kwargs, context):
        y = call(*args, **kwargs)
        return 2 * y if isinstance(context.module, nn.Dense) else y

    for source in Clamped(nnx_cell()), nnx.Bidirectional(nnx.RNN(nnx_cell()), Clamped(nnx_cell())):
        with pytest.raises(TypeError, match="Clamped with a `__call__` of its own"):
            convert.from_flax(source)
    cell = nnx_cell()
    cell.initialize_carry = lambda *_: (jnp.ones((4, 5)),) * 2
    with pytest.raises(ValueError, match="an initial carry of its own"):
        convert.from_flax(nnx.RNN(cell))
    module = nn.remat(nn.RNN)(nn.GRUCell(5))
    variables = random_like(jax.eval_shape(module.init, jax.random.key(0), X))
    assert convert.from_flax(module, variables).cell == "gru"
    with nn.intercept_methods(doubled), pytest.raises(ValueError, match="does not compute"):
        convert.from_flax(module, variables)
    gru = variables["params"]["cell"]
    for tree, message in [
        ({"a": gru, "b": {"i": gru["ir"], "h": gru["hr"]}}, r"\['b'\]: a SimpleCell, which cannot"),
        ({"forward_rnn": {"cell": gru}}, "only one direction of a `Bidirectional`"),
        (gru | {"hn": {"kernel": gru["hn"]["kernel"]}}, "no `hn/bias`"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert.from_flax(tree)


def test_no_haiku_core_is_left_out(lenient):
    import haiku as hk

    class Normed(hk.LSTM):
        def __call__(self, x, state):
            return super().__call__(hk.LayerNorm(-1, True, True)(x), state)

    def params(*makers):
        def step(x):
            core = hk.DeepRNN([make() for make in makers])
            return core(x, core.initial_state(len(x)))

        return random_like(jax.eval_shape(hk.transform(step).init, jax.random.key(0), X[:, 0]))

    lstm = functools.partial(hk.LSTM, 4)
    for source, message in [
        (params(lambda: lstm(name="encoder"), lstm), r"name='encoder': an LSTM.*\n.*name='lstm'"),
        (params(lambda: hk.VanillaRNN(3), lstm), "'vanilla_rnn' may be an hk.VanillaRNN"),
        (params(lambda: Normed(4, name="lstm")), r"no part of an hk.LSTM .*'lstm/layer_norm'"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert.from_haiku(source)
    with_head = params(lstm, lambda: hk.Linear(8), lambda: hk.nets.MLP([8, 8]))
    layer = layer_of(convert.from_haiku(with_head), time_major=True)

    state = hk.LSTMState(hidden=jnp.zeros((2, 4)), cell=jnp.ones((2, 4)))
    with pytest.raises(TypeError, match=r"fields \('hidden', 'cell'\). Pass them apart"):
        convert.to_carry(layer, state)
    for carry in state, (state,):
        with pytest.raises(TypeError, match="hidden"):
            convert.from_carry(layer, carry)
    carry = convert.to_carry(layer, [state.hidden], [state.cell])
    assert_equal(convert.from_carry(layer, carry), (state.hidden[None], state.cell[None]))
