"""``make bench``: Abreast and its peers in turn, on the same weights and threads."""
