"""The doctor: it gathers `Signals`, and each of the `rules` reads them."""
