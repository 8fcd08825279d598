"""What can be learnt. Each task is one file, with its loss, its metrics and its predictions."""
