"""The content of numpy's, pandas' and torch's values, whatever their layout in memory.

Each library is imported only for a value that came from it.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from blake3 import blake3

from actorflow._format.hashing.digests import digest_of_joined, digest_of_texts
from actorflow._format.hashing.tokens import LONG_TEXT

_X87_MANTISSA, _X87_BYTES = 63, 10
_WIDE = 32


def reader_of(cls: Any) -> Callable[[Any], object] | None:
    """The function that gives the content of this class's instances, if it is one of those libraries' own."""
    for library, name, read in _READERS:
        base = getattr(sys.modules.get(library), name, None)
        # A subclass from elsewhere that pickles itself in its own way has more to it.
        if base and issubclass(cls, base) and (_package(cls) == _package(base) or _pickles_as(cls, base)):
            return read
    return None


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _pickles_as(cls: Any, base: Any) -> bool:
    return all(getattr(cls, name) is getattr(base, name) for name in ("__reduce__", "__reduce_ex__", "__getstate__"))


def _array(value: Any) -> object:
    import numpy as np

    array = np.asarray(value)
    if array.dtype.names is not None:  # The bytes between its fields hold anything.
        return array.shape, [(name, _array(array[name])) for name in array.dtype.names]
    if array.dtype.hasobject:
        return array.shape, array.dtype.kind, array.ravel().tolist()
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
    return array.shape, flat.dtype.str, blake3(_significant_bytes(flat) if flat.nbytes else b"").digest()


def _significant_bytes(flat: Any) -> Any:
    """The bytes of a flat array, with one form of NaN and without the padding of long doubles."""
    import numpy as np

    if flat.dtype.kind in "fc":
        flat = flat.view(flat.real.dtype)
        if (is_nan := np.isnan(flat)).any():  # The sign of a computed NaN depends on the processor.
            flat = np.where(is_nan, flat.dtype.type("nan"), flat)
        if flat.itemsize > _X87_BYTES and np.finfo(flat.dtype).nmant == _X87_MANTISSA:
            return flat.view(np.uint8).reshape(-1, flat.itemsize)[:, :_X87_BYTES].copy()
    return flat.view(np.uint8)


def _scalar(value: Any) -> object:
    is_exact = value.dtype.kind in "biuSU" or value.dtype.char in "efdFD"
    return value.item() if is_exact else _array(value)


def _masked(value: Any) -> object:
    import numpy as np

    if value is np.ma.masked:
        return None
    return _array(value.filled()), _array(np.ma.getmaskarray(value))


def _values(holder: Any) -> object:
    """The content of the values of a series or an index."""
    import numpy as np

    return _array(holder.to_numpy()) if isinstance(holder.dtype, np.dtype) else _extension_array(holder.array)


def _extension_array(array: Any) -> object:
    import numpy as np
    import pandas as pd

    if isinstance(array, pd.Categorical):
        return array.categories, array.ordered, _array(array.codes)
    if isinstance(array, pd.arrays.DatetimeArray | pd.arrays.TimedeltaArray | pd.arrays.PeriodArray):
        return str(array.dtype), _array(array.asi8)
    if isinstance(array, pd.arrays.IntegerArray | pd.arrays.FloatingArray | pd.arrays.BooleanArray):
        return str(array.dtype), _array(array.isna()), _array(array.to_numpy(array.dtype.numpy_dtype, na_value=0))
    if isinstance(array.dtype, pd.StringDtype):
        return str(array.dtype), _texts(array)
    return str(array.dtype), _array(np.asarray(array, object))


def _texts(array: Any) -> object:
    """The content of an array of strings. Its dtype vouches for each item's type, which spares a pass over them."""
    import numpy as np

    with suppress(TypeError):  # A missing value has no length.
        if array.dtype.storage == "pyarrow" and (digest := _digest_of_arrow(array.__arrow_array__())):
            return digest
        texts = np.asarray(array, object).tolist()
        return digest_of_texts(texts) or texts
    is_missing = array.isna()
    return _array(is_missing), _texts(array[~is_missing])


def _digest_of_arrow(chunks: Any) -> bytes | None:
    """What `digest_of_texts` would give, taken from Arrow's buffers without making a string of each item."""
    import numpy as np
    from pyarrow import compute

    if chunks.null_count:
        raise TypeError("some are missing")
    texts = chunks.cast("large_string").combine_chunks()
    lengths = compute.utf8_length(texts).to_numpy()
    if not 0 < lengths.sum() <= LONG_TEXT * len(texts):
        return None
    _, offsets, data = texts.buffers()
    start, end = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)[[0, -1]]
    packed = bytearray(lengths.astype(np.uint8)) if lengths.max() < 256 else lengths.tolist()
    return digest_of_joined(packed, memoryview(data).cast("B")[start:end])


def _metadata(value: Any) -> object:
    return value.attrs, {name: getattr(value, name, None) for name in value._metadata}


def _frame(frame: Any) -> object:
    return frame.columns, frame.index, _columns(frame), _metadata(frame)


def _columns(frame: Any) -> object:
    """The content of a frame's columns. Taking one out costs microseconds, so a wide frame's go together by dtype."""
    import numpy as np

    if frame.shape[1] < _WIDE:
        return [_values(column) for _, column in frame.items()]
    places = defaultdict(list)
    for place, dtype in enumerate(frame.dtypes.tolist()):
        places[dtype if isinstance(dtype, np.dtype) else None].append(place)
    others = [_values(column) for _, column in frame.iloc[:, places.pop(None, [])].items()]
    return others, [(group, _array(frame.iloc[:, group].to_numpy().T)) for group in places.values()]


def _series(series: Any) -> object:
    return series.index, _values(series), _metadata(series)


def _range_index(index: Any) -> object:
    return index.name, len(index), index[:2].tolist()


def _multi_index(index: Any) -> object:
    return [index.get_level_values(level) for level in range(index.nlevels)]


def _tensor(tensor: Any) -> object:
    import torch

    data = tensor.detach()
    if data.is_nested:
        content: object = data.unbind()
    elif data.is_meta:
        content = tuple(data.shape)
    elif data.layout != torch.strided:
        data = data.to_sparse_coo().coalesce()
        content = tuple(data.shape), data.indices(), data.values()
    else:
        data = (data.dequantize() if data.is_quantized else data).cpu().resolve_conj().resolve_neg()
        flat = data.contiguous().as_strided([data.numel()], [1])
        content = tuple(data.shape), blake3(flat.view(torch.uint8).numpy()).digest()
    return str(tensor.dtype), str(tensor.layout), tensor.requires_grad, content


_READERS: list[tuple[str, str, Callable[[Any], object]]] = [
    ("numpy.ma", "MaskedArray", _masked),
    ("numpy", "ndarray", _array),
    ("numpy", "generic", _scalar),
    ("pandas", "DataFrame", _frame),
    ("pandas", "Series", _series),
    ("pandas", "RangeIndex", _range_index),
    ("pandas", "MultiIndex", _multi_index),
    ("pandas", "Index", lambda index: (index.name, _values(index))),
    ("pandas.api.extensions", "ExtensionArray", _extension_array),
    ("torch", "Tensor", _tensor),
    ("sqlalchemy", "Row", lambda row: (row._fields, tuple(row))),
]
