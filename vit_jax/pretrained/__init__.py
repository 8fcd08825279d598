"""Other libraries' weights, mapped onto our own modules. One file a foreign format."""
