"""Performance-critical primitives, each with a pure-JAX reference and backend implementations."""
