"""Conversion of a pandas Series or Index to and from arrays and primitive values."""

import pandas as pd

from jaxkern.storage.registry import Fields


def serialize_pandas(value: pd.Series | pd.Index, location: str) -> Fields:
    """Return the fields for `deserialize_pandas`, or raise ValueError if they would be lossy."""
    fields: Fields = {"values": value.to_numpy(), "dtype": str(value.dtype), "name": value.name}
    if isinstance(value, pd.Series):
        fields |= {"index": value.index, "attrs": value.attrs}
    if isinstance(value, pd.MultiIndex):
        fields = {"levels": [value.get_level_values(level) for level in range(value.nlevels)]}
    elif isinstance(value, pd.RangeIndex):
        fields["values"] = range(value.start, value.stop, value.step)
    elif isinstance(value.dtype, pd.CategoricalDtype):
        fields |= {"categories": value.dtype.categories, "ordered": value.dtype.ordered}
    elif isinstance(value, pd.DatetimeIndex | pd.TimedeltaIndex):
        fields["frequency"] = value.freqstr
    try:
        restored = deserialize_pandas(fields)
        is_lossless = type(restored) is type(value) and restored.dtype == value.dtype
        is_lossless = is_lossless and restored.equals(value)
    except (TypeError, ValueError):
        is_lossless = False
    if not is_lossless:
        raise ValueError(
            f"Cannot save {location}, a {type(value).__name__} of dtype {value.dtype}, without "
            "loss. Convert it to a NumPy array, or use pickle."
        )
    return fields


def deserialize_pandas(fields: Fields) -> pd.Series | pd.Index:
    """Invert `serialize_pandas`."""
    if "levels" in fields:
        return pd.MultiIndex.from_arrays(fields["levels"])
    dtype = fields["dtype"]
    if "categories" in fields:
        dtype = pd.CategoricalDtype(fields["categories"], fields["ordered"])
    if "index" in fields:
        series = pd.Series(fields["values"], fields["index"], dtype, fields["name"])
        series.attrs = fields["attrs"]
        return series
    index = pd.Index(fields["values"], dtype, name=fields["name"], tupleize_cols=False)
    return type(index)(index, freq=fields["frequency"]) if fields.get("frequency") else index
