"""Replaces a marked loop, once its platform and its devices are known."""

import functools
from collections.abc import Sequence

import jax
from jax.interpreters import mlir

from jaxlstm._loops import choice, keys, lean, native, plain
from jaxlstm._loops.marking import Held, loop_p


def _lower(
    ctx: mlir.LoweringRuleContext, *args: mlir.ir.Value, held: Held, platform: str, **_: object
) -> Sequence[mlir.ir.Value]:
    module = ctx.module_context
    # Under `shard_map` the rows are split already.
    is_manual = bool(getattr(module.axis_context, "manual_axes", ()))
    is_sharded = getattr(module.axis_context, "num_devices", None) != 1 and not is_manual
    chosen = choice.choose(held, platform, is_sharded and module.lowering_parameters.for_export)

    def run(*operands: jax.Array) -> Sequence[jax.Array]:
        if chosen.program:
            run_core = functools.partial(native.run, chosen.program, is_sharded)
            data = list(map(keys.unwrapped, operands))
            results = chosen.program.parts.run(data, run_core, plain.run_step_by_step)
            return list(map(keys.wrapped, results, ctx.avals_out))
        if chosen.split:
            return lean.run(chosen.split, operands)
        return held.primitive.bind(*operands, **held.params_for_jax())

    return mlir.lower_fun(run)(ctx, *args)


mlir.register_lowering(loop_p, functools.partial(_lower, platform="an accelerator"))
mlir.register_lowering(loop_p, functools.partial(_lower, platform="cpu"), "cpu")
