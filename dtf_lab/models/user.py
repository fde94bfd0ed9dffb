"""The user's own model: a compiled Keras model, or a function that returns one."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from dtf_lab.common.errors import ArgumentError
from dtf_lab.data.options import DataNeeds
from dtf_lab.models.base import Continuation, DataFacts, Model, ModelFacts, TrainedNetwork

if TYPE_CHECKING:
    from dtf_lab.networks.copying.blueprint import Blueprint


@dataclass(frozen=True)
class UserModel(Model):
    name = "user"

    needs: DataNeeds = field(default_factory=lambda: DataNeeds(as_given=True))
    plain_loss: bool = False  # A built-in model keeps this when the user compiles it anew.

    def facts(self, data: DataFacts) -> ModelFacts:
        return ModelFacts(self.needs, plain_loss=self.plain_loss)

    def blueprint(self, start: Blueprint) -> Blueprint:
        return replace(start, plain_loss=self.plain_loss)

    def continued(self, trained: TrainedNetwork) -> Continuation:
        from dtf_lab.networks.copying.blueprint import Blueprint

        start = Blueprint.of(trained.network, trained.builder)
        return Continuation(UserModel(plain_loss=self.plain_loss), trained.network, [start])


def as_model(given: Any, reseeds: bool = False) -> tuple[Model, Blueprint]:
    """Return the `Model` for what the user passed to `fit`, and what its training starts from."""
    import keras

    from dtf_lab.networks.copying import model_functions
    from dtf_lab.networks.copying.blueprint import Blueprint, require_tensorflow

    require_tensorflow()
    if isinstance(given, Model):
        return given, Blueprint()
    if isinstance(given, keras.Model):
        return UserModel(), Blueprint.of(given, reseeds=reseeds)
    if type(given).__module__.startswith("tf_keras"):
        raise ArgumentError("fit trains Keras 3 models. Train a tf_keras model with run.")
    if not callable(given) or isinstance(given, keras.Layer):
        raise ArgumentError(
            "model must be a compiled Keras 3 model or a function that returns one, "
            f"not {type(given).__name__}."
        )
    # A function that takes the input spec gets arrays as a matrix, just as it gets a table.
    needs = DataNeeds(as_given=not model_functions.takes_spec(given))
    return UserModel(needs), Blueprint(builder=partial(model_functions.call, given))
