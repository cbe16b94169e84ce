"""Conversion of a column's numbers to a common unit, as for "500 g" and "1.2 kg"."""

from collections.abc import Sequence

# In lower case, and the longer ones in the singular. "m" is in three families, so it is the
# other units of a column that select one.
UNIT_FAMILIES: tuple[dict[str, float], ...] = (
    {"": 1, "k": 1e3, "m": 1e6, "mn": 1e6, "million": 1e6, "b": 1e9, "bn": 1e9, "billion": 1e9},
    {"mg": 1e-3, "g": 1, "kg": 1e3, "t": 1e6, "oz": 28.349523125, "lb": 453.59237},
    {"mm": 1e-3, "cm": 0.01, "m": 1, "km": 1e3, "in": 0.0254, "ft": 0.3048, "mi": 1609.344},
    {"ml": 1e-3, "cl": 0.01, "dl": 0.1, "l": 1},
    {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12},
    {"ms": 1e-3, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
    | {"h": 3600, "hr": 3600, "hour": 3600, "d": 86_400, "day": 86_400, "week": 604_800}
    | {"month": 2_629_746, "yr": 31_556_952, "year": 31_556_952},
)


def find_unit_factors(templates: Sequence[str]) -> dict[str, float]:
    """Return the factor of each template, such as "#kg", relative to the smallest unit.

    Units of no common family, such as currencies, get 1, and differ only as categories.
    """
    suffixes = [template.partition("#")[2] for template in templates]
    for family in UNIT_FAMILIES:
        if all(suffix in family for suffix in suffixes):
            smallest = min(family[suffix] for suffix in suffixes)
            return {
                template: family[suffix] / smallest
                for template, suffix in zip(templates, suffixes, strict=True)
            }
    return dict.fromkeys(templates, 1.0)
