# The plan selects the backbones from the data, the hardware, `preset` and `time_limit`.
name: auto
