"""Model files: one .npz archive of arrays with a JSON manifest that describes the objects."""

import os
from pathlib import Path
from typing import Any

from jaxkern.storage import archive, encoding, pickles
from jaxkern.support.forking import check_not_forked


def save(model: object, path: str | os.PathLike[str]) -> None:
    """Write a model to a file that contains no code and that later releases can load.

    The write is atomic: if it fails, an existing file is left unchanged.

    Parameters
    ----------
    model : object
        A kernel, pure model, estimator or vision system, or a list, tuple or dictionary of them.
    path : str or path-like
        The output file. No extension is appended.

    Raises
    ------
    ValueError
        If `model` contains a user-defined function or class, or another value that cannot be
        stored without loss. Nothing is written in that case.
    """
    archive.write_archive(Path(path), *encoding.encode_model(model))


def load(path: str | os.PathLike[str], *, allow_pickle: bool = False) -> Any:
    """Load a model file, or a pickle, written by this or an earlier release.

    Parameters
    ----------
    path : str or path-like
        A file written by `save`. With `allow_pickle`, also one written by `pickle.dump` or
        `joblib.dump`.
    allow_pickle : bool, default=False
        Whether to load pickles, including those of jaxkern 0.4.0, which `pickle.load` cannot open.
        Loading a pickle can execute arbitrary code, so enable this only for trusted files.

    Returns
    -------
    object
        The saved object, with its JAX arrays on the default device.

    Raises
    ------
    ValueError
        If the file is corrupt, is not a model file, has a newer format version or does not fit in
        memory, or if it is a pickle and `allow_pickle` is False.
    """
    check_not_forked()
    if allow_pickle and not archive.has_zip_signature(Path(path)):
        return pickles.load_pickle(Path(path))
    with archive.open_archive(Path(path)) as contents:
        return encoding.decode_value(contents.description, contents)
