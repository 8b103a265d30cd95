"""Makes the trials that `_runtime/trials` asks for. It sits above the ops, since it calls them."""
