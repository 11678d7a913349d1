"""`AutoResume`, and the parts of a run that it saves."""
