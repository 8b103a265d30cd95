"""`python -m jaxlstm` reports what this installation can run."""

import jax

import jaxlstm

if __name__ == "__main__":
    print(f"jaxlstm {jaxlstm.__version__} on JAX {jax.__version__}")
    print(jaxlstm.features())
