# A custom model (model.path=FILE.keras) or a Keras application (model.application=MobileNetV2).
name: keras
min_size: 8
