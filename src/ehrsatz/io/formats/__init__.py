"""One module per file format. `registry` maps file suffixes to them."""
