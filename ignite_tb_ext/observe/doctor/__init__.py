"""The doctor: `intake` gathers `Signals`, and each of the `rules` reads them."""
