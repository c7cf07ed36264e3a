"""The schema of a model file of the current version.

The keys, kinds, types and axes here define the format, and are written as literals. Changing one
needs a new version and a migration. To rename a stored attribute, declare its field as
"key as new_name".
"""
