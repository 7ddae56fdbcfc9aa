"""Tables of labels, as people really save them."""
