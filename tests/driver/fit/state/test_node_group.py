import keras
import numpy as np
import pytest

from dtf_lab.protocol.transport import rpc
from tests.support import learnable, small_model


def frozen_model(seed):
    """With no seed, each process that calls it gets other frozen weights."""

    def build():
        model = small_model(keras.layers.Dense(2048, trainable=False, name="fixed"))
        kernel = model.get_layer("fixed").kernel
        kernel.assign(np.random.default_rng(seed).normal(size=kernel.shape) / 9)
        return model

    return build


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "seed"), [("sync", None), ("ps", None), ("local", 1)])
def test_the_result_has_the_frozen_weights_that_all_workers_trained_with(
    cluster, tmp_path, mode, seed
):
    options = {
        "label": "y",
        "mode": mode,
        "checkpoint_dir": tmp_path,
        "validation_data": learnable(),
    }
    cluster.fit(frozen_model(seed), learnable(), **options)
    with pytest.warns(UserWarning, match="Resuming"):
        trained = cluster.fit(frozen_model(seed), learnable(), epochs=2, **options)
    loss = cluster.evaluate(trained, learnable())["loss"]
    assert loss == pytest.approx(trained.history.val_loss.iloc[-1], abs=1e-5)
    if seed:
        with pytest.raises(ValueError, match="other frozen weights"):
            cluster.fit(frozen_model(2), learnable(), epochs=3, **options)


@pytest.mark.parametrize("direct", [True, False])
def test_weights_pass_through_the_scheduler_only_if_there_is_no_other_way(
    cluster, monkeypatch, direct
):
    scheduler, sizes = cluster.client.cluster.scheduler, []
    handle = scheduler.handlers[rpc.HANDLER]

    async def measured(request):
        answer = await handle(request)
        if b"KeepModel" not in request[0][:200]:
            sizes.append(
                len(request[0]) + len(answer[0]) + 2**18 * (len(request) + len(answer) - 2)
            )
        return answer

    monkeypatch.setitem(scheduler.handlers, rpc.HANDLER, measured)
    monkeypatch.setattr(cluster._link, "_direct", direct)
    model = small_model(keras.layers.Dense(512), keras.layers.Dense(512))
    trained = cluster.fit(model, learnable(60), label="y", epochs=2, batch_size=60, mode="sync")
    assert int(trained.model.optimizer.iterations) == 2 and (max(sizes) < 2**18) == direct
