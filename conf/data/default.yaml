# data.path: class directories, a label table or TFRecord shards. If null, the demo dataset.
path: null
