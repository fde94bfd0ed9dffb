import contextlib
import io
import subprocess

import fsspec
import keras
import numpy as np
import pytest
import tensorflow as tf

import dtf_lab
from tests.support import ROOT, dask_client, learnable, missing, program, until

pytestmark = [pytest.mark.slow, pytest.mark.deployed]
PORTS = {"hdfs": 8020, "webhdfs": 9870}


@pytest.fixture(scope="module")
def data_nodes(network, tmp_path_factory):
    """A NameNode on host 0. Yields a function that starts a DataNode on another host."""
    if not (jars := ROOT / "build/hadoop").exists():
        missing("Hadoop is absent: run make test-deployments")
    folder, head = tmp_path_factory.mktemp("hdfs"), network.address(0)
    settings = {
        "fs.defaultFS": f"hdfs://{head}:8020",
        "dfs.replication": 2,
        "dfs.permissions.enabled": "false",
        "dfs.namenode.http-address": f"{head}:9870",
        "dfs.namenode.datanode.registration.ip-hostname-check": "false",
        "dfs.heartbeat.interval": 1,
        "dfs.namenode.heartbeat.recheck-interval": 500,
        "dfs.client.block.write.replace-datanode-on-failure.policy": "NEVER",
    }

    def server(host, kind, *words):
        own = settings | {
            "hadoop.tmp.dir": folder / str(host),
            "dfs.datanode.hostname": network.address(host),
        }
        (config := folder / f"config-{host}").mkdir(exist_ok=True)
        pairs = [f"<property><name>{k}</name><value>{v}</value></property>" for k, v in own.items()]
        for name in ("core", "hdfs"):
            (config / f"{name}-site.xml").write_text(
                f"<configuration>{''.join(pairs)}</configuration>"
            )
        java = [program("java"), "-Xmx400m", "-XX:TieredStopAtLevel=1", "-cp", f"{config}:{jars}/*"]
        java.append("--add-opens=java.base/java.lang=ALL-UNNAMED")  # WebHDFS needs it on Java 17.
        main = f"org.apache.hadoop.hdfs.server.{kind.lower()}.{kind}"
        return network.start(host, *java, main, *words, stdout=subprocess.DEVNULL)

    assert server(0, "NameNode", "-format").wait(90) == 0
    server(0, "NameNode")
    return lambda host: server(host, "DataNode")


def sparse_records(rows):
    random, records = np.random.default_rng(0), []
    for _ in range(rows):
        example, ids = tf.train.Example(), random.choice(40, random.integers(1, 5), replace=False)
        example.features.feature["words"].int64_list.value.extend(ids)
        example.features.feature["y"].int64_list.value.append(int(ids.min() < 10))
        records.append(example.SerializeToString())
    return records


@pytest.mark.parametrize("protocol", PORTS)
def test_training_reads_and_writes_hdfs_through_the_loss_of_a_data_node(
    network, data_nodes, protocol, tmp_path
):
    import requests

    def live():
        with contextlib.suppress(requests.ConnectionError, LookupError):
            state = f"http://{network.address(0)}:9870/jmx?qry=Hadoop:service=NameNode,name=FSNamesystemState"
            return requests.get(state, timeout=9).json()["beans"][0]["NumLiveDataNodes"]

    until(lambda: live() == 0, 90)
    servers = [data_nodes(1), data_nodes(2)]
    root = f"{protocol}://{network.address(0)}:{PORTS[protocol]}/{protocol}"
    until(lambda: live() == 2, 90)
    store, path = fsspec.core.url_to_fs(root)
    with tf.io.TFRecordWriter(str(tmp_path / "part")) as writer:
        for record in sparse_records(500):
            writer.write(record)
    for number in range(4):
        store.pipe_file(f"{path}/sparse/{number}.tfrecord", (tmp_path / "part").read_bytes())
        learnable(500, number).to_parquet(buffer := io.BytesIO())
        store.pipe_file(f"{path}/dense/{number}.parquet", buffer.getvalue())
    lose = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: servers[0].kill())
    options = {"label": "y", "mode": "ps", "epochs": 8, "batch_size": 32, "callbacks": [lose]}
    try:
        with dask_client() as client, dtf_lab.start(client, ps=1, worker=2) as dtf:
            for kind, own in {"sparse": {"ids": "words", "max_length": 4}, "dense": {}}.items():
                rows, run = dtf_lab.read(f"{root}/{kind}"), f"{root}/{kind}-run"
                dtf.fit(dtf_lab.tabular(), rows, checkpoint_dir=run, **options, **own).save(
                    f"{run}/model"
                )
                assert dtf.evaluate(dtf_lab.load(f"{run}/model"), rows)["accuracy"] > 0.9
                with pytest.warns(UserWarning, match="after 8 of 8 epochs"):
                    dtf.fit(dtf_lab.tabular(), rows, checkpoint_dir=run, **options, **own)
    finally:
        servers[1].kill()
