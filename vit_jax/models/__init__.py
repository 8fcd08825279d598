"""The networks, on stock Flax layers. Their parameter paths are the checkpoint format."""
