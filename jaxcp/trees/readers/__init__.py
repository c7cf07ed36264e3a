"""One reader per library, which converts its models and model files to `TreeTable`s."""
