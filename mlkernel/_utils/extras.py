"""The check for an optional dependency, whose error includes the install command."""

from importlib.util import find_spec


def require_module(module: str, extra: str, purpose: str) -> None:
    """Raise ImportError unless `module` is installed."""
    if find_spec(module) is None:
        raise ImportError(
            f'{purpose} needs {module}. Install it with `pip install ".[{extra}]"` in a '
            f"clone of mlkernel, or with `pip install {module}`."
        )
