"""Speed, applied to any Flax model from outside through `flax.linen.intercept_methods`.

An interceptor is given each call of a submodule's method, and may compute it in another way. Each
one here computes the same function as the plain layer, and a test shows it.
"""
