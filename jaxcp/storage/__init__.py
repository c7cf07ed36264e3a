"""The model file: an explicit schema of arrays and JSON, validated before any kernel reads it."""
