# A TensorFlow Datasets image classification set: data=tfds data.name=NAME
name: ""
