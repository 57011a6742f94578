"""One module per data standard. `registry` lists them."""
