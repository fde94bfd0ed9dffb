"""The base of the frozen records that describe generated inputs and programs."""

from dataclasses import dataclass, fields


class Record:
    """Makes each subclass a frozen dataclass whose repr is code and leaves out the defaults."""

    def __init_subclass__(cls):
        dataclass(frozen=True, repr=False)(cls)

    def __repr__(self):
        values = ((field, getattr(self, field.name)) for field in fields(self))
        given = (f"{field.name}={value!r}" for field, value in values if value != field.default)
        return f"{type(self).__name__}({', '.join(given)})"
