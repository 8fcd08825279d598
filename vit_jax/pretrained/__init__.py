"""Other libraries' weights, mapped onto our own modules."""
