# A linear probe: closed-form ridge regression on several feature layers of frozen backbones.
name: probe
stages:
  - {name: probe, solve: true}
