"""Online states: pytrees of fixed shapes, with pure functions that update them.

A state carries every tuned value, in its arrays or in a static `settings` record. The defaults
apply only to new states, so changing one does not affect a saved state.
"""
