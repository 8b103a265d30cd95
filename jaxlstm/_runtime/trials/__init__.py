"""How `auto` learns whether the CUDA kernels are right and fast on a card. See docs/auto.md."""
