"""Converts Arrow columns to strings, and normalizes the labels in them."""

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxcp.data.labels import map_case_variants


def is_string_type(dtype: pa.DataType) -> bool:
    if pa.types.is_dictionary(dtype):
        return is_string_type(dtype.value_type)
    return dtype in (pa.string(), pa.large_string(), pa.string_view())


def is_binary_type(dtype: pa.DataType) -> bool:
    return dtype in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(dtype)


def cast_to_strings(values: pa.Array) -> pa.Array:
    """Cast to strings. Periods, times, durations, UUIDs and bytes use `str`, as in a data frame."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if not _needs_python_str(values.type):
        return values.cast(pa.string())
    objects = values.to_pylist() if values.type == pa.uuid() else values.to_pandas()
    codes, distinct = pd.factorize(pd.Series(objects))
    return pa.array(map(str, distinct), pa.string()).take(pa.array(codes, mask=codes < 0))


def merge_case_variants(labels: pd.Categorical) -> pd.Categorical:
    """Replace labels that differ only in letter case by their most frequent variant."""
    by_frequency = labels.value_counts().sort_values(ascending=False, kind="stable").index
    variants = map_case_variants(by_frequency)
    return recode_labels(labels.codes, [variants[name] for name in labels.categories])


def recode_labels(codes: np.ndarray, names: list[str | None]) -> pd.Categorical:
    """Map each code to `names[code]`, which may repeat. None and the code -1 are missing values."""
    recoded, labels = pd.factorize(np.array(names, object))
    return pd.Categorical.from_codes(np.append(recoded, -1)[codes], labels)


def _needs_python_str(dtype: pa.DataType) -> bool:
    checks = pa.types.is_time, pa.types.is_duration, is_binary_type
    return isinstance(dtype, pa.BaseExtensionType) or any(check(dtype) for check in checks)
