"""The networks, as stateless Flax modules. Parameter paths are the checkpoint format."""
