"""MATLAB's files, which SVHN and ImageNet's development kit use."""

from typing import Any

from lowkey.errors import UsageError


def matlab_arrays(file: Any, name: str, *keys: str) -> list[Any]:
    from scipy.io import loadmat

    try:
        content = loadmat(file, variable_names=keys)
        return [content[key] for key in keys]
    except Exception as error:  # scipy raises errors of many kinds on damaged files
        raise UsageError(f"Cannot read {' and '.join(keys)} from {name}: {error}.") from error
