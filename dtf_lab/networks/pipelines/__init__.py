"""Input that comes as ready batches: `tf.data` datasets, PyDatasets and generators."""
