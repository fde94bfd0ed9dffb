"""Generated optimizers."""

import keras
from hypothesis import strategies as st

from tests.compare.records import Record

_RATE = 0.01
# A large epsilon keeps a gradient that is only rounding noise from becoming a whole step.
_KINDS = {
    "SGD": {},
    "momentum": {"momentum": 0.8, "nesterov": True},
    "Adam": {"epsilon": 1e-3},
    "AdamW": {"epsilon": 1e-3, "weight_decay": 0.1},
    "RMSprop": {"epsilon": 1e-3},
    "Adagrad": {},
    "Nadam": {"epsilon": 1e-3},
}
_EXTRAS = {
    None: {},
    "clipnorm": {"clipnorm": 0.1},
    "global_clipnorm": {"global_clipnorm": 0.2},
    "clipvalue": {"clipvalue": 0.05},
    "ema": {"use_ema": True, "ema_momentum": 0.7},
    "ema overwrite": {"use_ema": True, "ema_momentum": 0.7, "ema_overwrite_frequency": 3},
    "accumulation": {"gradient_accumulation_steps": 3},
}


class Optimizer(Record):
    kind: str = "SGD"
    schedule: str | None = None
    extra: str | None = None
    wrapper: str | None = None

    @property
    def has_a_plain_rate(self):
        return self.schedule is None and self.wrapper != "multi"

    def _rate(self):
        schedules = keras.optimizers.schedules
        match self.schedule:
            case "cosine":
                return schedules.CosineDecay(_RATE, 20, 0.1)
            case "steps":
                return schedules.PiecewiseConstantDecay([3, 9], [_RATE, 2 * _RATE, _RATE / 4])
        return _RATE

    def build(self):
        kind = getattr(keras.optimizers, "SGD" if self.kind == "momentum" else self.kind)
        optimizer = kind(self._rate(), **_KINDS[self.kind], **_EXTRAS[self.extra])
        match self.wrapper:
            case "loss scale":
                return keras.optimizers.LossScaleOptimizer(optimizer, 64.0, dynamic_growth_steps=5)
            case "multi":
                choice = keras.optimizers.OptimizerMap(
                    optimizer, {".*bias": keras.optimizers.SGD(2 * _RATE)}
                )
                return keras.optimizers.MultiOptimizer(choice)
        return optimizer


optimizers = st.builds(
    Optimizer,
    st.sampled_from(list(_KINDS)),
    st.sampled_from([None, None, None, "cosine", "steps"]),
    st.sampled_from([None] * 5 + list(_EXTRAS)),
    st.sampled_from([None] * 7 + ["loss scale", "multi"]),
)
