name: imagenette/320px
