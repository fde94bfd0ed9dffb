"""Warn of encodings that are legal, and seldom what was meant."""

from __future__ import annotations

import re

from dtf_lab.common.logs import warn
from dtf_lab.data.encoding.spec import Encoding

_ENTITIES = "user|item|movie|film|customer|product|account|session|device|store|shop|ad|order"
_LIKE_AN_ID = re.compile(
    rf"(?i:({_ENTITIES})(id)?|(.*[\W_])?(id|key|uid|sku|zip|zipcode|postcode)|id[\W_].*)|.*[a-z]I[dD]"
)


def warn_about(encoding: Encoding) -> None:
    features = [(field, column) for field in encoding.role("x") for column in field.columns]
    for field, column in features:
        is_number = field.form == "matrix" and column.kind == "int" and len(features) > 1
        if is_number and _LIKE_AN_ID.fullmatch(str(column.name)):
            warn(
                f"Column {column.name!r} looks like an id, and is fed as a number. Name it in ids= "
                "or categories=, leave it out of features, or cast it to float to keep it so."
            )
    labels = {column.name for field in encoding.role("y") for column in field.columns}
    for name in labels & {column.name for _, column in features} if encoding.window else ():
        warn(
            f"The last row of each window holds its own label, {name!r}, so the model can copy "
            "it. To forecast, use the next row's value as the label, made with shift(-1)."
        )
