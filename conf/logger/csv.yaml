csv:
  _target_: lightning.pytorch.loggers.CSVLogger
  name: ""
  version: ""
