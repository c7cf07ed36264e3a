"""Splits a batch into chunks, tiles and shards, and pads it to one of a few shapes."""
