"""The `mesh-test-forgery` interface, as a thin layer over the same pass."""
