"""Two ways to fit a model: gradient descent, and the linear probe."""
