"""Translation: its training problem, beam search, and a trained model in use."""
