"""The adaptive method: a learned correction, and a learned distribution of its errors."""
